"""A finding, as `check` reports it."""

from typing import NamedTuple

from ckptlaunch.planning.rules.job_rule import Severity

SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")


class Finding(NamedTuple):
    rule: str
    severity: Severity
    file: str
    line: int | None  # None on the command line
    message: str  # what will happen
    fix: str
