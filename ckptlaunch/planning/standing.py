"""How well a layout fits, and what one estimate proves about the layouts near it."""

from bisect import bisect_right
from enum import IntEnum
from functools import lru_cache
from itertools import accumulate

from ckptlaunch.estimate import margin
from ckptlaunch.estimate.activations import activations_of, offloaded_checkpoints, profiles_of
from ckptlaunch.estimate.folding import fold_of
from ckptlaunch.estimate.memory import RESIDENT_PARTS, Memory
from ckptlaunch.estimate.verdict import Verdict
from ckptlaunch.estimate.workload import Workload, workload_for
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.spec import Spec

_BATCHLESS_PHASES = ("load", "optimizer")
# A block needs as much in backward whether or not it is checkpointed. Leaving the last ones out spares only
# their checkpoints, and the forward pass that runs beside a gradient: no more than this many hidden states.
_SPARED_STATES = 4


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


def share_over(memory: Memory) -> float:
    """By what share the fuller of the card and the host is over what leaves it room."""
    host = memory.host_capacity_bytes
    host_limit = margin.less_headroom(host, memory.headroom) if host else memory.usual_host_bytes
    gpu = gpu_limit(memory, Standing.ROOM)
    return max(memory.required_bytes / max(gpu, 1), memory.host_bytes / max(host_limit, 1)) - 1


def state_allows(spec: Spec, memory: Memory, wanted: Standing) -> bool:
    """Whether the state leaves a layout any hope, whatever its passes hold. It must offload no activations."""
    gathered = _bytes_of(memory, *RESIDENT_PARTS, "buffers")
    on_gpu = max(gathered, *(memory.phases[phase] for phase in _BATCHLESS_PHASES))
    needed = margin.required(on_gpu, spec.machine) if wanted in FITTING else on_gpu + memory.context_bytes
    if needed > gpu_limit(memory, wanted):
        return False
    machine = spec.machine
    if machine.on_cpu or machine.gpu.shares_host_memory:
        memory = memory._replace(host_bytes=memory.host_phases["load"])  # the other phases hold passes too
    return memory.has_room_on_host if wanted is Standing.ROOM else memory.fits_host


def is_a_near_miss(memory: Memory) -> bool:
    """Whether the card lacks room by so little that one reduction's buffers may decide the verdict."""
    least = max(memory.phases.values()) - _bytes_of(memory, "buffers") + memory.context_bytes
    return not memory.has_room_on_gpu and least <= memory.capacity_bytes


def one_pass_may_need_less(memory: Memory, growth: float) -> bool:
    """Whether what accumulation holds can outweigh the activations of a micro-batch that is `growth` times larger."""
    if growth == 1 or memory.has_room_on_gpu:
        return False
    return (growth - 1) * _bytes_of(memory, "activations", "logits") < _bytes_of(
        memory, "gradients", "buffers"
    )


def passes_may_fit(spec: Spec, shape: ModelShape, of_state: Memory, limit: int) -> bool:
    """False if the blocks' own tensors are too much beside the state, whatever is checkpointed.

    `spec` has every layer checkpointed, or its pinned number. This is far cheaper than an estimate.
    """
    workload = workload_for(spec, shape)
    checkpointed = spec.layout.checkpointed_layers(shape.layers)
    offloaded = offloaded_checkpoints(workload, checkpointed) if spec.layout.offload.activations else 0
    held = _fullest_backward(workload, checkpointed, offloaded, spec.layout.offload_overlap)
    held -= _SPARED_STATES * workload.hidden_bytes
    needed = margin.required(_bytes_of(of_state, *RESIDENT_PARTS) + held, spec.machine)
    return needed <= limit or _may_do_without_checkpoints(spec, shape, of_state, limit)


@lru_cache(maxsize=256)
def _fullest_backward(workload: Workload, checkpointed: int, offloaded: int, overlaps: bool) -> int:
    activations = activations_of(
        workload, checkpointed, offloaded=offloaded, overlaps=overlaps, under_fsdp1=False
    )
    last_block = -2
    return activations.others_in_backward[last_block] + activations.backward[last_block]


def may_fit_with_fewer_layers(all_layers: Spec, shape: ModelShape, memory: Memory, limit: int) -> bool:
    """Whether a layout that is too large with every layer checkpointed may fit with fewer."""
    spared = _SPARED_STATES * workload_for(all_layers, shape).hidden_bytes
    if memory.required_bytes - spared <= limit:
        return True
    is_recomputing = memory.required_bytes - 2 * _bytes_of(memory, "temporaries") <= limit
    return is_recomputing and _may_do_without_checkpoints(all_layers, shape, memory, limit)


def _may_do_without_checkpoints(spec: Spec, shape: ModelShape, memory: Memory, limit: int) -> bool:
    """Where gradients outweigh activations, recomputation only adds to the peak."""
    if 2 * shape.layers * workload_for(spec, shape).hidden_bytes > limit:  # a layer keeps that at the least
        return False
    return layers_needed_at_least(spec, shape, memory, limit) <= 1


def layers_needed_at_least(spec: Spec, shape: ModelShape, memory: Memory, limit: int) -> int:
    """With fewer layers checkpointed, what the others keep for backward is too much by itself.

    `memory` is that of any layout with the same placement.
    """
    resident = _bytes_of(memory, *RESIDENT_PARTS)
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
