"""Fold a deep model's repeating layers, so that an estimate costs little more than a shallow model's.

Where blocks repeat, what the activations hold changes by the same amount from one repeat to the next. So only the
units at each end of such a stretch are worked out, and those between them lie on a straight line.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice
from operator import eq, indexOf, sub
from typing import NamedTuple

from ckptlaunch.models.shape import ModelShape

_LEAST_FOLDED = 64  # layers; fewer are quicker to work out one by one
_LONGEST_PERIOD = 16


class Stretch(NamedTuple):
    """Units whose blocks repeat with a period. Unit 0 is the embeddings."""

    start: int
    stop: int
    period: int

    def is_straight_in(self, figures: Sequence[int]) -> bool:
        """Whether figures, of which there is one for each unit, change alike from each repeat to the next."""
        inside = figures[self.start : self.stop]
        changes = list(map(sub, inside[self.period :], inside))
        return changes[self.period :] == changes[: -self.period]


class Gap(NamedTuple):
    """A slot that stands for many units, one in each repeat. A period before and after it are two slots like them."""

    slot: int
    units: range
    within: Stretch


class Fold(NamedTuple):
    """A model as a row of slots, each of which is one unit or a gap."""

    units: tuple[int, ...]  # the first in each slot
    counts: tuple[int, ...]
    gaps: tuple[Gap, ...]


@lru_cache(maxsize=256)
def fold_of(shape: ModelShape, checkpointed: int) -> Fold:
    units: list[int] = []
    gaps: list[Gap] = []
    taken = 0
    for stretch in _stretches(shape):
        period = stretch.period
        # The last block that is checkpointed ends one line, and the next starts another.
        parts = (
            range(stretch.start, min(stretch.stop, checkpointed)),
            range(max(stretch.start, checkpointed + 1), stretch.stop),
        )
        for part in parts:
            if len(part) < _LEAST_FOLDED:
                continue
            start = part.start + period
            stop = start + (len(part) // period - 2) * period
            units += range(taken, start)
            for first in range(start, start + period):
                gaps.append(Gap(slot=len(units), units=range(first, stop, period), within=stretch))
                units.append(first)
            taken = stop
    units += range(taken, shape.layers + 2)
    counts = [1] * len(units)
    for gap in gaps:
        counts[gap.slot] = len(gap.units)
    return Fold(units=tuple(units), counts=tuple(counts), gaps=tuple(gaps))


@lru_cache(maxsize=16)
def _stretches(shape: ModelShape) -> tuple[Stretch, ...]:
    return tuple(_find_stretches(shape.order_of_kinds))


def _find_stretches(kinds: Sequence[int]) -> Iterator[Stretch]:
    start = 0
    while len(kinds) - start > _LEAST_FOLDED:
        rest = kinds[start:]
        lengths = {period: _repeating(rest, period) for period in range(1, _LONGEST_PERIOD + 1)}
        period = max(lengths, key=lengths.__getitem__)
        if lengths[period] > _LEAST_FOLDED:
            # The first and the last of these blocks have other neighbours, so they are left out.
            yield Stretch(start=start + 2, stop=start + lengths[period], period=period)
        start += lengths[period]


def _repeating(kinds: Sequence[int], period: int) -> int:
    """How many of the first kinds repeat with this period."""
    return period + indexOf(chain(map(eq, kinds, islice(kinds, period, None)), [False]), False)
