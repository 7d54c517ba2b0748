"""An idea for making a job fit, and how it is tried."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from ckptlaunch.estimate.memory import Memory
from ckptlaunch.models.resolve import Shapes
from ckptlaunch.spec import Spec

T = TypeVar("T")
Change = dict[str, Any]
Idea = tuple[Change, str]  # with why it helps


class Fitting(NamedTuple):
    """Some layout that leaves the headroom free."""

    spec: Spec
    memory: Memory
    shapes: Shapes


Attempt = Callable[[Change], Fitting | None]  # plans the job as it was asked for, with a change

SHORTEST = 64
LENGTH_STEP = 64


def first_that_fits(changes: list[Change], attempt: Attempt) -> Change | None:
    return _first(changes, lambda change: attempt(change) is not None)


def _first(options: Sequence[T], fits: Callable[[T], bool]) -> T | None:
    """Bisects options that are ordered from the smallest change to the largest."""
    if not options or not fits(options[-1]):
        return None
    return options[bisect_left(range(len(options) - 1), True, key=lambda index: fits(options[index]))]
