"""The arithmetic of padding and packing, against real batches and TRL's own packing."""

import random
from statistics import mean

import datasets
import pytest

from ckptlaunch.data.batching import Spread, packed_row
from ckptlaunch.data.feeding import Packing

DRAW = random.Random(0)
LENGTHS = [1 + int(DRAW.lognormvariate(4, 0.9)) for _ in range(3000)]
SPREAD = Spread((length, 1) for length in LENGTHS)


def test_percentiles_are_lengths_that_occur():
    spread = Spread([(10, 9), (500, 1)])
    assert [spread.percentile(percent) for percent in (0, 50, 90, 91, 100)] == [10, 10, 10, 500, 500]


@pytest.mark.parametrize(("together", "ranks", "batches"), [(1, 1, 1), (8, 1, 1), (2, 8, 1), (2, 4, 8)])
def test_the_width_of_a_batch_is_that_of_drawn_ones(together, ranks, batches):
    draw = random.Random(1)

    def one_rank():
        return sum(max(draw.choices(LENGTHS, k=together)) for _ in range(batches)) / batches

    drawn = mean(max(one_rank() for _ in range(ranks)) for _ in range(2000))
    expected = SPREAD.slowest_rank(padded_together=together, ranks=ranks, batches=batches)
    assert expected == pytest.approx(drawn, rel=0.05)


@pytest.mark.parametrize("packing", Packing)
def test_packed_rows_are_as_full_as_trls(packing):
    from trl import pack_dataset

    rows = datasets.Dataset.from_dict({"input_ids": [[1] * length for length in LENGTHS]})
    packed = pack_dataset(rows, 128, packing.value)["input_ids"]
    assert packed_row(SPREAD, 128, packing) == pytest.approx(mean(map(len, packed)), rel=0.01)


def test_samples_of_over_half_a_row_cannot_be_packed():
    assert packed_row(Spread([(70, 5000)]), 128, Packing.WHOLE) == 70
