"""What a rule about a job is: a function whose name is the rule's and whose docstring is its row in the manual."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from ckptlaunch.common.errors import InputError
from ckptlaunch.estimate.memory import Memory
from ckptlaunch.job.origin import Origin
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.spec import Spec

Severity = Literal["error", "warning", "note"]


class ModeNotAllowedError(InputError):
    """The way in which a checkpoint is stored rules out the job's mode."""


class Case(NamedTuple):
    """A job, with as much as is known about it."""

    spec: Spec
    origins: Mapping[str, Origin] = {}
    shape: ModelShape | None = None
    memory: Memory | None = None


class Problem(NamedTuple):
    what: str  # with no full stop
    keys: tuple[str, ...] = ()  # at fault. `check` needs each to be stated, and points at the first
    fix: str = ""  # in the words of a config
    flag_fix: str = ""  # in the words of our own flags
    severity: Severity | None = None  # milder than the rule's, where the outcome is not certain
    is_of_the_mode: bool = False  # the checkpoint allows the mode under no layout
    is_refused: bool = False  # even when pinned, as the training or the estimate would be wrong in silence


Problems = Iterator[Problem]
Finder = Callable[[Case], Problems]


class JobRule(NamedTuple):
    name: str
    summary: str
    severity: Severity | None  # None for a caveat of the estimate, which is no fault in any file
    find: Finder


def job_rule(severity: Severity | None) -> Callable[[Finder], JobRule]:
    def make(find: Finder) -> JobRule:
        return JobRule(name=rule_name(find), summary=rule_summary(find), severity=severity, find=find)

    return make


caveat = job_rule(None)


def rule_name(function: Callable[..., object]) -> str:
    return function.__name__.replace("_", "-")


def rule_summary(function: Callable[..., object]) -> str:
    return " ".join((function.__doc__ or "").split())


def rules_in(namespace: Mapping[str, Any]) -> tuple[JobRule, ...]:
    """A module's rules, in the order in which it defines them."""
    return tuple(value for value in namespace.values() if isinstance(value, JobRule))
