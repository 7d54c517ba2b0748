"""Existing configs, turned into findings."""

from ckptlaunch.check.before_run import run_findings
from ckptlaunch.check.findings import Finding

__all__ = ["Finding", "run_findings"]
