"""What one GPU holds at one moment."""

from typing import NamedTuple

from ckptlaunch.estimate.holdings import Holdings

_NO_UNIT = -1


class Moment(NamedTuple):
    """The bytes that are allocated at one moment. Moments compare by their totals."""

    total: int
    unit: int = _NO_UNIT  # the one that is running
    # What makes up the total, beside the resident bytes.
    gradients: int = 0
    buffers: int = 0  # gathered weights, buckets and reduction buffers
    activations: int = 0  # of the units that are not running
    working: int = 0  # the running unit's own tensors, or the optimizer's
    cache: int = 0  # of keys and values, in generation
    extra: int = 0  # the job's `extra_memory`


def moment_of(
    rank: Holdings,
    *,
    unit: int = _NO_UNIT,
    gradients: int = 0,
    buffers: int = 0,
    activations: int = 0,
    working: int = 0,
    cache: int = 0,
) -> Moment:
    """The moment at which a rank holds these beside what is resident."""
    total = rank.resident + gradients + buffers + activations + working + cache
    return Moment(total, unit, gradients, buffers, activations, working, cache)
