"""What a rule about files is: a function whose name is the rule's and whose docstring is its row in the manual."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ckptlaunch.check.launch import Launch
from ckptlaunch.common.errors import nearest, shown
from ckptlaunch.libraries.configs.settings import Setting
from ckptlaunch.planning.rules.job_rule import Severity, rule_name, rule_summary

_NEAR_ENOUGH_TO_SUGGEST = 0.7  # a similarity, from 0 to 1
_MOST_CHOICES_LISTED = 8


class Fault(NamedTuple):
    """What a rule has found: where, what will happen, and what to do."""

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
    in_own_words: bool = False  # it already names the keys of a framework's recipe


def rule(
    severity: Severity,
    *,
    repaired_by_run: bool = False,
    weighed_by_plan: bool = False,
    in_own_words: bool = False,
) -> Callable[[Function], Rule]:
    """Makes a Rule of the function that it decorates. `severity` is that of its worst fault."""

    def make(function: Function) -> Rule:
        return Rule(
            name=rule_name(function),
            severity=severity,
            summary=rule_summary(function),
            function=function,
            repaired_by_run=repaired_by_run,
            weighed_by_plan=weighed_by_plan,
            in_own_words=in_own_words,
        )

    return make


def rename_or_delete(key: str, valid: Iterable[str]) -> str:
    """The fix for an unknown key, with the nearest valid one if any is near."""
    match = nearest(key, valid, _NEAR_ENOUGH_TO_SUGGEST)
    return f"Rename it to {match}, or delete it." if match else "Delete it."


def not_one_of(setting: Setting, choices: Iterable[str], reader: str) -> Fault:
    """The fault of a value that is not among the choices of `reader`, a library."""
    choices = list(choices)
    if setting.value is False and "no" in choices:
        message = f"A bare no is read as false, which {reader} refuses for {setting.name}."
        return Fault(setting, message, "Write 'no' in quotes.")
    match = nearest(str(setting.value), choices)
    expected = match or f"one of {', '.join(choices[:_MOST_CHOICES_LISTED])}"
    return not_a(setting, expected, reader)


def not_a(setting: Setting, expected: str, reader: str) -> Fault:
    """The fault of a value that `reader`, a library, refuses. `expected` says what it takes."""
    message = f"{setting.name} is {shown(setting.value)}, which {reader} refuses."
    return Fault(setting, message, f"Use {expected}.")
