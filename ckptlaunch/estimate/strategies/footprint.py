"""What every strategy reports: the bytes it holds at each moment, and the bytes it moves."""

from collections.abc import Sequence
from typing import NamedTuple

from ckptlaunch.estimate.recipe import Recipe
from ckptlaunch.estimate.weights import Weights
from ckptlaunch.libraries.optimizers import Optimizer
from ckptlaunch.libraries.zero_settings import ZeroSettings


class Setup(NamedTuple):
    """All that a strategy's memory depends on. Batch size and checkpointing are not in it."""

    recipe: Recipe
    strategy: str
    ranks: int
    shards: int  # ranks that one copy of the model is divided over
    local_ranks: int
    optimizer: Optimizer
    passes: int  # 1, 2, or 3 for any more: later passes are alike
    loaded_width: int
    offload_optimizer: bool
    offload_params: bool
    sync_each_batch: bool
    bucket_view: bool
    reduce_width: int
    fsdp_version: int
    splits_root: bool
    loads_on_one_rank: bool
    loads_on_host: bool
    zero: ZeroSettings | None


class Held(NamedTuple):
    """Beside the resident bytes, for each unit."""

    gradients: Sequence[int]
    buffers: Sequence[int]  # gathered weights, buckets and reduction buffers


class Pass(NamedTuple):
    forward: Held
    backward: Held  # during a unit's backward; its own new gradients are in its profile
    keeps_gradients: bool  # those stay until the unit ends, and are not added into a buffer at once
    reduce: Held  # just after a unit's backward
    before_forward: Held | None = None  # while a unit's weights are gathered
    before_backward: Held | None = None


class Footprint(NamedTuple):
    weights: int
    optimizer: int  # moments, and master weights where they are a separate copy
    passes: tuple[Pass, ...]
    step_gradients: int
    step_buffers: int
    step_temporaries: int
    idle: int  # gradients and buffers that stay between steps
    inference_buffers: int
    load: int  # the GPU's whole peak
    save_buffers: int
    # Host memory of one node.
    host_resident: int = 0
    host_load: int = 0
    host_save: int = 0


class Traffic(NamedTuple):
    """Bytes of one step on one rank. A collective is counted as its whole tensor; an all-reduce as two."""

    overlapped: float = 0  # among the shards, beside compute
    exposed: float = 0  # among the shards, with nothing to hide behind
    last_backward: float = 0  # among all ranks, beside the step's last backward only
    between_nodes: float = 0  # hybrid sharding's all-reduce of each shard
    host: float = 0
    copied: float = 0  # on the GPU, into and out of the collectives' buffers
    collectives: float = 0
    hooks: float = 0  # Python hooks that run in the training thread


def step_temporaries(optimizer: Optimizer, weights: Weights, width: int, shards: int) -> int:
    # Adafactor also makes fp32 copies of a 16-bit weight and of its gradient.
    one_at_a_time = optimizer.tensor_temporaries + 2 * (optimizer.factored and width < 4)
    whole = optimizer.foreach_temporaries * weights.trained * width
    return (whole + one_at_a_time * weights.largest_trained * 4) // shards


def state_bytes(setup: Setup, weights: Weights, width: int) -> tuple[int, int]:
    """The optimizer's moments for one rank: on the GPU, and on the host."""
    state = weights.optimizer_bytes(setup.optimizer, width) // setup.shards
    return (0, state) if setup.offload_optimizer or setup.optimizer.paged else (state, 0)


def finished_after(sizes: Sequence[int]) -> list[int]:
    """For each unit, the sum over the units that come before it in backward."""
    total, sums = 0, []
    for size in reversed(sizes):
        sums.append(total)
        total += size
    return sums[::-1]


def quantising_peak(setup: Setup, weights: Weights) -> int:
    """A whole model as it is loaded: each weight arrives unquantised before it is packed."""
    widths = setup.recipe.widths
    unquantised = weights.largest * setup.loaded_width * (setup.recipe.quant is not None)
    return weights.stored_bytes(widths.frozen, widths.trained) + weights.scales + unquantised
