"""Existing configs, turned into findings."""

from ckptlaunch.check.before_run import run_findings

__all__ = ["run_findings"]
