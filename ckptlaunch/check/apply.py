"""Apply the rules to a launch."""

from collections.abc import Iterable, Iterator
from itertools import islice

from ckptlaunch.check.findings import Finding
from ckptlaunch.check.launch import Launch
from ckptlaunch.check.own_words import reworded
from ckptlaunch.check.rules import RULES
from ckptlaunch.check.rules.definition import Fault, Rule
from ckptlaunch.common.secrets import hide

_MOST_A_RULE = 50  # of one launch; a file with more is not a config


def faults(launch: Launch, rules: Iterable[Rule] = RULES) -> Iterator[tuple[Rule, Fault]]:
    for rule in rules:
        for fault in islice(rule.function(launch), _MOST_A_RULE):
            if rule.weighed_by_plan and launch.as_planned:
                fault = fault._replace(severity="note")
            if launch.recipe and not rule.in_own_words:
                message, fix = reworded(fault.message, launch.recipe), reworded(fault.fix, launch.recipe)
                fault = fault._replace(message=message, fix=fix)
            yield rule, fault


def finding(rule: Rule, fault: Fault) -> Finding:
    """A fault as it is reported, with no secret or control character in it."""
    return Finding(
        rule=rule.name,
        severity=fault.severity or rule.severity,
        file=_safe_to_print(fault.at.file),
        line=fault.at.line,
        message=_safe_to_print(fault.message),
        fix=_safe_to_print(fault.fix),
    )


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    """Sorts findings by file and line. A file that two launches share reports each finding once."""
    return sorted(dict.fromkeys(findings), key=lambda found: (found.file, found.line or 0))


def _safe_to_print(text: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in hide(text))
