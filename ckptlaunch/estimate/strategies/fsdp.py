"""What FSDP2 and FSDP1 have in common. Each rank holds a shard of every unit, and gathers one unit at a time.

This file has the resident shards, the gradients, loading, saving and traffic. The buffers that come and go
during a pass differ between the two versions, and are in `fsdp2.py` and `fsdp1.py`. The host is in `fsdp_host.py`.
"""

from collections.abc import Sequence
from itertools import accumulate
from operator import add, sub
from typing import Literal, NamedTuple

from ckptlaunch.estimate.strategies import fsdp_host, host_loading
from ckptlaunch.estimate.strategies.footprint import (
    Footprint,
    FrozenFootprint,
    Gathered,
    HeldPerUnit,
    Inference,
    PassFootprint,
    Traffic,
    sums_of_later_units,
)
from ckptlaunch.estimate.strategies.strategy_settings import (
    StrategySettings,
    optimizer_state,
    pinned_shards,
    step_temporaries,
    stepped,
    stored_bytes,
    whole_load_peak,
)
from ckptlaunch.estimate.weights import UnitWeights, Weights

_HOOKS_PER_UNIT = 4  # before and after its forward and its backward


class Wrapping(NamedTuple):
    """The units as FSDP wraps them.

    The root is whatever is not wrapped by itself. It is gathered from the start of forward to the end of
    backward, and its gradients are reduced last, as if they were the embeddings'.
    """

    gathered: list[int]  # bytes of each unit's whole weights; 0 for a unit that is in the root
    trained: list[int]  # elements of the gradients that are reduced when each unit's backward ends
    trained_in_towers: int  # elements of the gradients of a tower's blocks, which are reduced block by block
    root: int  # bytes of the root's whole weights
    head_gradient_in_root: int  # bytes of the head's gradient, if it must wait for the root's reduction
    # Bytes of other units that stay gathered while each unit runs, the root among them.
    kept_gathered: list[int]


def wrap(settings: StrategySettings, weights: Weights, *, root_holds_both_ends: bool) -> Wrapping:
    """Wraps each block by itself. The embeddings and the head are either likewise, or both in the root.

    A tower's blocks are wrapped too, and are too small to count while they are gathered one at a time.
    """
    recipe = settings.recipe
    gathered = _gathered_bytes(settings, weights.units)
    trained = [unit.trained for unit in weights.units]
    towers, other_layers = _gathered_bytes(settings, (weights.side_blocks, weights.in_root))
    gathered[0] -= towers
    trained[0] -= max(weights.side_blocks.trained, settings.without_gradient)  # one is part of the other
    if root_holds_both_ends:
        root = gathered[0] + gathered[-1]
        head_gradient = trained[-1] * recipe.gradient_width
        trained[0] += trained[-1]
        gathered[0] = gathered[-1] = trained[-1] = 0
    else:  # the root has any learned position table, and the layers that are in no block
        root = recipe.shape.positions * recipe.shape.hidden * recipe.widths.weights + other_layers
        head_gradient = 0
        gathered[0] -= root

    if settings.strategy.keeps_gathered_weights:  # each unit stays whole from its forward until its backward
        kept_gathered = list(accumulate(gathered[:-1], initial=root + towers))
    else:
        kept_gathered = [root] * len(gathered)
    return Wrapping(
        gathered=gathered,
        trained=trained,
        trained_in_towers=max(weights.side_blocks.trained - settings.without_gradient, 0),
        root=root,
        head_gradient_in_root=head_gradient,
        kept_gathered=kept_gathered,
    )


def _gathered_bytes(settings: StrategySettings, units: Sequence[UnitWeights]) -> list[int]:
    """Each unit's whole weights, in the widths that forward sees."""
    frozen_width = settings.recipe.widths.weights
    trained_width = settings.recipe.gradient_width
    return [unit.frozen * frozen_width + unit.trained * trained_width + unit.packed for unit in units]


class Accumulation(NamedTuple):
    """A pass's place in its step. Without sync, gradients stay whole on every rank until the step's last."""

    finds: Literal["nothing", "shards", "whole gradients"]  # left by the step's earlier passes
    syncs: bool  # it reduces each unit's gradients, and keeps this rank's shard of them


def accumulations(settings: StrategySettings) -> list[Accumulation]:
    """The passes of a step that can be its fullest."""
    if settings.passes == 1:
        return [Accumulation(finds="nothing", syncs=True)]
    if settings.sync_each_batch:
        return [Accumulation(finds="shards", syncs=True)]
    first = Accumulation(finds="nothing", syncs=False)
    between = Accumulation(finds="whole gradients", syncs=False)
    last = Accumulation(finds="whole gradients", syncs=True)
    return [first, last] if settings.passes == 2 else [first, last, between]


class UnitBuffers(NamedTuple):
    """The buffers at each moment of one unit's turns, beside the weights that are kept gathered."""

    before_forward: int
    forward: int
    before_backward: int
    backward: int
    after_backward: int


def pass_footprint(
    settings: StrategySettings,
    wrapping: Wrapping,
    accumulation: Accumulation,
    buffers: Sequence[UnitBuffers],
    *,
    whole_width: int,
    keeps_gradients: bool,
) -> PassFootprint:
    """Puts each unit's buffers together with the gradients that the pass holds by then.

    `whole_width` is that of gradients which wait, whole, for a later pass to reduce them.
    """
    units = len(buffers)
    shard_width = 0 if settings.weights_on_host else settings.recipe.widths.trained
    trained = [wrapping.trained[0] + wrapping.trained_in_towers, *wrapping.trained[1:]]
    shards = [size * shard_width // settings.shards for size in trained]
    whole = [size * whole_width for size in trained]
    found = {"nothing": [0] * units, "shards": shards, "whole gradients": whole}[accumulation.finds]
    left_behind = shards if accumulation.syncs else whole

    # As backward leaves each unit, that unit's gradients go from what the pass found to what it leaves behind.
    at_start = sum(found)
    waiting_head = wrapping.head_gradient_in_root if keeps_gradients else 0
    grown = sums_of_later_units(list(map(sub, left_behind, found)))
    after_head = [at_start + waiting_head + growth for growth in grown]
    in_backward = [*after_head[:-1], at_start]
    in_forward = [at_start] * units

    def held(gradients: list[int], own_buffers: Sequence[int]) -> HeldPerUnit:
        return HeldPerUnit(gradients=gradients, buffers=list(map(add, wrapping.kept_gathered, own_buffers)))

    return PassFootprint(
        before_forward=held(in_forward, [unit.before_forward for unit in buffers]),
        forward=held(in_forward, [unit.forward for unit in buffers]),
        before_backward=held(in_backward, [unit.before_backward for unit in buffers]),
        backward=held(in_backward, [unit.backward for unit in buffers]),
        after_backward=held(after_head, [unit.after_backward for unit in buffers]),
        keeps_gradients=keeps_gradients,
    )


def footprint(
    settings: StrategySettings, weights: Weights, wrapping: Wrapping, passes: Sequence[PassFootprint]
) -> Footprint:
    recipe = settings.recipe
    widths = recipe.widths
    stored = stored_bytes(recipe, weights)
    weight_shard = stored // settings.shards
    gradient_shard = stepped(settings, weights) * widths.trained // settings.shards
    state = optimizer_state(settings, weights, widths.trained)

    if settings.weights_on_host:  # the gradients and the optimizer's step are there too
        resident = weights.scales
        step_gradients = temporaries = 0
    else:
        resident = weights.scales + weight_shard
        step_gradients = gradient_shard
        temporaries = step_temporaries(settings, weights)

    # To be loaded or saved, a unit is whole on the GPU twice, in its width at rest.
    width_at_rest = max(widths.frozen, widths.trained) if recipe.full else widths.frozen
    whole_unit_twice = 2 * (max(wrapping.root, *wrapping.gathered) * width_at_rest // widths.weights)
    load = resident + whole_unit_twice
    if settings.loads_on_host:  # each weight visits the GPU to be quantised
        load = max(load, weights.largest_in_a_block * settings.loaded_width + weights.largest_packed)
    elif recipe.quant:  # it is quantised on the GPU, whole, and only then sharded
        load = max(load, whole_load_peak(recipe, weights, settings.loaded_width))

    return Footprint(
        weights=resident,
        optimizer=state.on_gpu,
        passes=tuple(passes),
        step_gradients=step_gradients,
        step_buffers=0,
        step_temporaries=temporaries,
        idle=0,
        gathered=_gathered(wrapping, passes[0])._replace(
            whole_model=whole_bytes(settings, weights), one_weight=weights.largest * width_at_rest
        ),
        save_buffers=whole_unit_twice,
        load=load,
        host=fsdp_host.footprint(settings, weights),
    )


def _gathered(wrapping: Wrapping, one_pass: PassFootprint) -> Gathered:
    """Neither the root nor the head is resharded after forward, so a later pass finds them whole."""
    assert one_pass.before_forward is not None
    gathering, running = one_pass.before_forward.buffers, one_pass.forward.buffers
    head = wrapping.gathered[-1]

    def from_unit(first: int, found_whole: int) -> Inference:
        return Inference(
            between_blocks=max(max(gathering[first:-1]) + found_whole, gathering[-1]),
            in_blocks=max(running[1:-1]) + found_whole,
            at_head=running[-1],
        )

    # A root that holds the embeddings has a staging buffer as large, until the first block has been gathered.
    past_the_roots_buffer = 0 if wrapping.gathered[0] else min(2, len(gathering) - 2)
    return Gathered(
        after_backward=from_unit(0, 0),
        first_pass=from_unit(0, head),
        later_passes=from_unit(past_the_roots_buffer, head),
        left=wrapping.kept_gathered[-1] + head,
        left_head=head,
        round_the_root=gathering[0] + 2 * head,  # only the root frees the head's staging buffer
    )


def reference_footprint(settings: StrategySettings, weights: Weights, *, gathered: int) -> FrozenFootprint:
    """A reference, which TRL shards over the same ranks as the trained model. It gathers so much as it runs."""
    # Without resharding after forward it stays gathered, as no backward comes to release it.
    stays_gathered = whole_bytes(settings, weights) if settings.strategy.keeps_gathered_weights else 0
    beside = max(gathered - stays_gathered, 0)
    shard = stored_bytes(settings.recipe, weights) // settings.shards
    on_host = settings.local_ranks * pinned_shards(settings, weights) if settings.weights_on_host else 0
    return FrozenFootprint(
        weights=(0 if settings.weights_on_host else shard) + weights.scales + stays_gathered,
        gathered=Inference.throughout(beside),
        fetched=whole_bytes(settings, weights) - stays_gathered,
        host_resident=on_host,
        host_load=on_host + host_loading.loading_peak(settings, weights),
    )


def whole_bytes(settings: StrategySettings, weights: Weights) -> int:
    """All of a model's weights, gathered."""
    return weights.stored_bytes(settings.recipe.widths.weights, settings.recipe.gradient_width)


def traffic(settings: StrategySettings, weights: Weights, passes: int, *, wrapped_units: int) -> Traffic:
    gathers = passes if settings.strategy.keeps_gathered_weights else 2 * passes
    syncs = passes if settings.sync_each_batch else 1
    gathered = gathers * whole_bytes(settings, weights)
    reduced = syncs * weights.trained * settings.reduce_width

    host = 0.0
    if settings.weights_on_host:
        weight_shard = stored_bytes(settings.recipe, weights) / settings.shards
        gradient_shards = syncs * weights.trained * settings.recipe.widths.trained / settings.shards
        host = gathers * weight_shard + gradient_shards
    return Traffic(
        overlapped=gathered + reduced,
        copied=gathered + reduced,
        between_nodes=2 * reduced / settings.shards if settings.replicas > 1 else 0,
        host=host,
        collectives=(gathers + syncs) * wrapped_units,
        hooks=passes * _HOOKS_PER_UNIT * wrapped_units,
    )
