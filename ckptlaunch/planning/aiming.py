"""Find where a job starts to fit. Memory is nearly linear in layers and in tokens, so aiming beats halving."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple


class Try(NamedTuple):
    excess: float  # over the limit, in any unit
    goes_on: bool  # the answer is further on


def first_place(low: int, high: int, attempt: Callable[[int], Try]) -> int:
    """The first place from `low` to `high` at which an attempt does not go on, or else `high`."""
    excess = {place: attempt(place).excess for place in (high, low)}
    while low < high:
        place = (low + high) // 2
        if (aim := _crossing(excess)) is not None and low - 1 <= aim <= high:
            place = min(max(aim, low), high - 1)
        found = attempt(place)
        excess[place] = found.excess
        if found.goes_on:
            low = place + 1
        else:
            high = place
    return low


def _crossing(excess: Mapping[int, float]) -> int | None:
    """Where the line through the last two tries falls to zero, if it falls."""
    if len(excess) < 2:
        return None
    (one, at_one), (other, at_other) = list(excess.items())[-2:]
    slope = (at_other - at_one) / (other - one)
    return math.ceil(other - at_other / slope) if slope < 0 else None
