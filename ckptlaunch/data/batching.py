"""The arithmetic of lengths: their spread, the longest of a batch, and the rows that packing makes."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate
from math import ceil, sqrt

from ckptlaunch.data.feeding import Packing

_PACKED_TOGETHER = 1000  # samples; TRL packs each batch of `Dataset.map` by itself


class Spread:
    """How many samples have each length."""

    def __init__(self, counts: Iterable[tuple[int, int]]) -> None:
        merged: Counter[int] = Counter()
        for length, count in counts:
            merged[length] += count
        self.counts = sorted(merged.items())
        self.samples = merged.total()
        self._no_longer = list(accumulate(count for _, count in self.counts))

    @property
    def mean(self) -> float:
        return sum(length * count for length, count in self.counts) / self.samples

    def percentile(self, percent: float) -> int:
        """The least length that this many in a hundred do not exceed."""
        return self.counts[bisect_left(self._no_longer, ceil(self.samples * percent / 100))][0]

    def share_over(self, limit: int) -> float:
        return sum(count for length, count in self.counts if length > limit) / self.samples

    def longest_of(self, draws: int) -> float:
        """The mean length of the longest among so many samples, drawn at random."""
        mean = 0.0
        chance_of_shorter = 0.0
        for (length, _), no_longer in zip(self.counts, self._no_longer, strict=True):
            chance_of_no_longer = (no_longer / self.samples) ** draws
            mean += length * (chance_of_no_longer - chance_of_shorter)
            chance_of_shorter = chance_of_no_longer
        return mean

    def slowest_rank(self, *, padded_together: int, ranks: int, batches: int) -> float:
        """The mean width of a batch on the rank that the others wait for, where ranks meet after so many batches.

        Luck evens out over the batches, so that rank's lead shrinks with the root of their number.
        """
        usual = self.longest_of(padded_together)
        return usual + (self.longest_of(padded_together * ranks) - usual) / sqrt(batches)


def packed_row(spread: Spread, seq_len: int, packing: Packing) -> float:
    """The mean tokens in a packed row. It packs samples at even steps through the spread, as TRL would."""
    if packing is Packing.WRAPPED:
        return seq_len
    count = min(spread.samples, _PACKED_TOGETHER)
    lengths = [spread.percentile(100 * (step + 0.5) / count) for step in range(count)]
    if packing is Packing.WHOLE:
        lengths = [min(length, seq_len) for length in lengths]
    full_rows = sum(length // seq_len for length in lengths)
    return sum(lengths) / (full_rows + _best_fit_rows([length % seq_len for length in lengths], seq_len))


def _best_fit_rows(lengths: list[int], seq_len: int) -> int:
    """The longest goes first, and each into the row with the least room that holds it."""
    room: list[int] = []
    for length in sorted(filter(None, lengths), reverse=True):
        row = bisect_left(room, length)
        free = room.pop(row) if row < len(room) else seq_len
        insort(room, free - length)
    return len(room)
