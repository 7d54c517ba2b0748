"""What every strategy reports: the bytes that it holds at each moment, and the bytes that it moves."""

from collections.abc import Sequence
from itertools import accumulate
from operator import add
from typing import NamedTuple

from ckptlaunch.estimate.folding import Stretch


class HeldPerUnit:
    """What a strategy holds, beside the resident bytes, at one moment of each unit's turn."""

    __slots__ = ("_straight", "buffers", "gradients", "totals")

    def __init__(self, *, gradients: Sequence[int], buffers: Sequence[int]) -> None:
        self.gradients = gradients
        self.buffers = buffers  # gathered weights, buckets and reduction buffers
        self.totals = list(map(add, gradients, buffers))
        self._straight: dict[Stretch, bool] = {}

    def is_straight(self, stretch: Stretch) -> bool:
        if stretch not in self._straight:
            self._straight[stretch] = stretch.is_straight_in(self.totals)
        return self._straight[stretch]


class PassFootprint(NamedTuple):
    """The moments of a unit's turns in one pass. `estimate.phases` adds the activations of each."""

    forward: HeldPerUnit
    backward: HeldPerUnit  # less the gradients that the unit is making, which are in its profile
    after_backward: HeldPerUnit  # while those are reduced
    keeps_gradients: bool  # they stay until the unit's backward ends, and are not added into a buffer at once

    # While the unit's weights are gathered, for a strategy that can hold more then.
    before_forward: HeldPerUnit | None = None
    before_backward: HeldPerUnit | None = None

    # What the head starts to gather when its own backward begins. A loss that runs inside the head meets that too.
    prefetched_by_head: int = 0


class Inference(NamedTuple):
    """The most that is held in each part of a pass without gradients."""

    between_blocks: int = 0  # while the next one's weights are gathered
    in_blocks: int = 0
    at_head: int = 0

    @classmethod
    def throughout(cls, size: int) -> "Inference":
        return cls(size, size, size)

    def beside(self, other: "Inference") -> "Inference":
        return Inference(*map(add, self, other))


class Gathered(NamedTuple):
    """The trained model's weights that are whole on a rank outside the passes that train."""

    after_backward: Inference = Inference()  # in a pass without gradients that finds nothing gathered
    first_pass: Inference = Inference()  # in one that follows another such pass
    later_passes: Inference = Inference()  # in those that make each new token
    left: int = 0  # by such passes, until the next backward ends
    left_head: int = 0  # the part of that which a pass that trains would not hold all along
    round_the_root: int = 0  # while the embeddings are gathered, if the last pass went round FSDP2's root
    whole_model: int = 0  # what gathering all of the weights at once adds
    one_weight: int = 0  # and gathering the largest


class HostFootprint(NamedTuple):
    """The tensors of the trained model that are in one node's host memory."""

    load: int  # the whole peak until training starts
    resident: int  # from the first step on
    step: int  # beside `resident`
    save: int  # likewise
    resume: int  # the whole peak while a checkpoint is read


class Footprint(NamedTuple):
    """What one rank holds of the model that is trained."""

    # Resident from the first step on.
    weights: int
    optimizer: int  # moments, and master weights where they are a separate copy

    # Beside that.
    passes: tuple[PassFootprint, ...]  # those of a step that differ from each other
    step_gradients: int
    step_buffers: int
    step_temporaries: int
    idle: int  # gradients and buffers that stay between steps
    gathered: Gathered
    save_buffers: int

    load: int  # the GPU's whole peak while the model loads

    host: HostFootprint


class FrozenFootprint(NamedTuple):
    """What one rank holds of a model that only runs forward."""

    weights: int = 0  # resident
    gathered: Inference = Inference()  # beside that, while it runs
    fetched: int = 0  # in all, from the other shards, by each of its passes
    # Host memory of one node.
    host_resident: int = 0
    host_load: int = 0


class Traffic(NamedTuple):
    """Bytes of one step on one rank. A collective is counted as its whole tensor; an all-reduce as two."""

    overlapped: float = 0  # among the shards, beside compute
    exposed: float = 0  # among all ranks, with nothing to hide behind
    last_backward: float = 0  # among all ranks, beside the step's last backward only
    between_nodes: float = 0  # hybrid sharding's all-reduce of each shard
    host: float = 0
    copied: float = 0  # on the GPU, into and out of the collectives' buffers
    collectives: float = 0  # how many there are
    hooks: float = 0  # how many Python hooks run in the training thread

    def with_gathers(self, size: float) -> "Traffic":
        """With so many more bytes of weights gathered among the shards."""
        return self._replace(overlapped=self.overlapped + size, copied=self.copied + size)


def sums_of_later_units(sizes: Sequence[int]) -> list[int]:
    """For each unit, the sum over the units after it, whose backward comes before its own."""
    return list(accumulate(reversed(sizes[1:]), initial=0))[::-1]
