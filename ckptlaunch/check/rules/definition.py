"""What a rule about files is: a function whose name is the rule's and whose docstring is its row in the manual."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ckptlaunch.check.launch import Launch
from ckptlaunch.common.errors import nearest, shown
from ckptlaunch.libraries.configs.settings import Setting
from ckptlaunch.planning.rules.job_rule import Severity, rule_name, rule_summary


class Fault(NamedTuple):
    at: Setting
    message: str
    fix: str
    severity: Severity | None = None  # milder than the rule's, where the outcome is not certain


Faults = Iterator[Fault]
Function = Callable[[Launch], Faults]


class Rule(NamedTuple):
    name: str
    severity: Severity
    summary: str
    function: Function
    repaired_by_run: bool  # `ckptlaunch run` replaces the setting, or has already said so in its plan
    weighed_by_plan: bool  # a risk that a plan states when it is made, so only a note on unedited files


def rule(
    severity: Severity, *, repaired_by_run: bool = False, weighed_by_plan: bool = False
) -> Callable[[Function], Rule]:
    def make(function: Function) -> Rule:
        return Rule(
            name=rule_name(function),
            severity=severity,
            summary=rule_summary(function),
            function=function,
            repaired_by_run=repaired_by_run,
            weighed_by_plan=weighed_by_plan,
        )

    return make


def rename_or_delete(key: str, valid: Iterable[str]) -> str:
    match = nearest(key, valid, 0.7)
    return f"Rename it to {match}, or delete it." if match else "Delete it."


def not_one_of(setting: Setting, choices: Iterable[str], reader: str) -> Fault:
    choices = list(choices)
    match = nearest(str(setting.value), choices)
    if setting.value is False and "no" in choices:
        return Fault(
            setting,
            f"A bare no is read as false, which {reader} refuses for {setting.name}.",
            "Write 'no' in quotes.",
        )
    fix = f"Use {match}." if match else f"Use one of {', '.join(choices[:8])}."
    return Fault(setting, f"{setting.name} is {shown(setting.value)}, which {reader} refuses.", fix)


def not_a(setting: Setting, expected: str, reader: str) -> Fault:
    return Fault(
        setting, f"{setting.name} is {shown(setting.value)}, which {reader} refuses.", f"Use {expected}."
    )
