"""How well a layout fits, and what one estimate proves about the layouts near it."""

from bisect import bisect_right
from enum import IntEnum
from functools import lru_cache
from itertools import accumulate

from ckptlaunch.estimate import margin
from ckptlaunch.estimate.activations import profiles_of
from ckptlaunch.estimate.folding import fold_of
from ckptlaunch.estimate.memory import Memory
from ckptlaunch.estimate.verdict import Verdict
from ckptlaunch.estimate.workload import Workload, workload_for
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.spec import Spec

_RESIDENT_PARTS = ("weights", "optimizer", "teacher")
_BATCHLESS_PHASES = ("load", "optimizer")


class Standing(IntEnum):
    """Any layout beats all of a later standing, however fast they are."""

    ROOM = 0  # it leaves the headroom free
    IN_HOST_HEADROOM = 1  # a full host is no reason to fill the card too
    IN_GPU_HEADROOM = 2
    IN_MARGIN = 3  # it fits only if the allocator has less slack than is allowed for
    SHORT_OF_HOST = 4  # and of nothing else
    SHORT_OF_GPU = 5


FITTING = (Standing.ROOM, Standing.IN_HOST_HEADROOM, Standing.IN_GPU_HEADROOM)


def standing(memory: Memory) -> Standing:
    if memory.has_room:
        return Standing.ROOM
    if memory.fits:
        return Standing.IN_HOST_HEADROOM if memory.has_room_on_gpu else Standing.IN_GPU_HEADROOM
    if memory.verdict is Verdict.TIGHT:
        return Standing.IN_MARGIN
    return Standing.SHORT_OF_HOST if memory.fits_gpu else Standing.SHORT_OF_GPU


def shortfall(memory: Memory) -> tuple[Standing, int]:
    """Orders by standing, and then by the memory that is short."""
    place = standing(memory)
    return place, memory.host_bytes if place is Standing.SHORT_OF_HOST else memory.required_bytes


def gpu_limit(memory: Memory, wanted: Standing) -> int:
    """The most that a layout of the wanted standing may need of the card."""
    if wanted < Standing.IN_GPU_HEADROOM:
        return margin.less_headroom(memory.capacity_bytes, memory.headroom)
    return memory.capacity_bytes


def state_allows(spec: Spec, memory: Memory, wanted: Standing) -> bool:
    """Whether the state leaves a layout any hope, whatever its passes hold. It must offload no activations."""
    gathered = _bytes_of(memory, *_RESIDENT_PARTS, "buffers")
    on_gpu = max(gathered, *(memory.phases[phase] for phase in _BATCHLESS_PHASES))
    if margin.required(on_gpu, spec.machine) > gpu_limit(memory, wanted):
        return False
    machine = spec.machine
    if machine.on_cpu or machine.gpu.shares_host_memory:
        memory = memory._replace(host_bytes=memory.host_phases["load"])  # the other phases hold passes too
    return memory.has_room_on_host if wanted is Standing.ROOM else memory.fits_host


def one_pass_may_need_less(memory: Memory, growth: float) -> bool:
    """Whether what accumulation holds can outweigh the activations of a micro-batch that is `growth` times larger."""
    if growth == 1 or memory.has_room_on_gpu:
        return False
    return (growth - 1) * _bytes_of(memory, "activations", "logits") < _bytes_of(
        memory, "gradients", "buffers"
    )


def layers_needed_at_least(spec: Spec, shape: ModelShape, memory: Memory, limit: int) -> int:
    """With fewer layers checkpointed, what the others keep for backward is too much by itself.

    `memory` is that of any layout with the same placement.
    """
    resident = _bytes_of(memory, *_RESIDENT_PARTS)
    kept = _kept_by_last_layers(workload_for(spec, shape))
    return shape.layers - bisect_right(
        kept, limit, key=lambda size: margin.required(resident + size, spec.machine)
    )


@lru_cache(maxsize=256)
def _kept_by_last_layers(workload: Workload) -> list[int]:
    """What the last layer keeps if it is not checkpointed, what the last two keep, and so on."""
    shape = workload.recipe.shape
    # The first layer is left out, as what it keeps depends on whether the embeddings are trained.
    slots = zip(fold_of(shape, 1).units, profiles_of(workload, 1, training=True), strict=True)
    of_kind = {shape.order_of_kinds[unit - 1]: profile.kept for unit, profile in list(slots)[2:-1]}
    return list(accumulate([*(of_kind.get(kind, 0) for kind in reversed(shape.order_of_kinds[1:])), 0]))


def _bytes_of(memory: Memory, *parts: str) -> int:
    return sum(memory.parts.get(part, 0) for part in parts)
