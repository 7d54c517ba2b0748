"""FSDP2 and FSDP1, wrapped block by block: each rank holds a shard, and gathers one unit at a time."""

from typing import NamedTuple

from ckptlaunch.estimate.strategies.footprint import (
    Footprint,
    Held,
    Pass,
    Setup,
    Traffic,
    finished_after,
    quantising_peak,
    state_bytes,
    step_temporaries,
)
from ckptlaunch.estimate.weights import Unit, Weights


class _Groups(NamedTuple):
    """The units as FSDP sees them. A root that holds both embeddings and head is listed first."""

    gathered: list[int]  # bytes
    trained: list[int]  # elements
    root: int  # bytes that stay gathered from the start of forward to the end of backward
    held: list[int]  # bytes of other units that stay gathered while a unit runs
    head_gradient: int  # bytes of an untied head's gradient, which waits for the root's reduction


def _gathered_bytes(setup: Setup, unit: Unit) -> int:
    widths = setup.recipe.widths
    return unit.frozen * widths.weights + unit.trained * _gradient_width(setup) + unit.packed


def _gradient_width(setup: Setup) -> int:
    return setup.recipe.widths.weights if setup.recipe.full else setup.recipe.widths.adapters


def _groups(setup: Setup, weights: Weights) -> _Groups:
    gathered = [_gathered_bytes(setup, unit) for unit in weights.units]
    trained = [unit.trained for unit in weights.units]
    root = head_gradient = 0
    if setup.fsdp_version == 1 or not setup.splits_root or setup.recipe.shape.tied:
        root, head_gradient = gathered[0] + gathered[-1], trained[-1] * _gradient_width(setup)
        trained[0] += trained[-1]
        gathered[0] = gathered[-1] = trained[-1] = 0
    else:  # only a learned position table is left in the root
        root = setup.recipe.shape.positions * setup.recipe.shape.hidden * setup.recipe.widths.weights
        gathered[0] -= root
    held, total = [], root
    for size in gathered:
        held.append(total)
        total += size * (setup.strategy == "fsdp-grad-op")
    return _Groups(gathered, trained, root, held, head_gradient)


def _pass(setup: Setup, groups: _Groups, first: bool, sync: bool) -> Pass:
    """One micro-batch. Without sync, gradients stay whole on every rank until the step's last."""
    version2, shards = setup.fsdp_version == 2, setup.shards
    width, reduce_width = _gradient_width(setup), setup.reduce_width
    gathered, trained = groups.gathered, groups.trained
    units, resharded = len(gathered), setup.strategy != "fsdp-grad-op"
    trained_width = setup.recipe.widths.trained
    shard_width = 0 if setup.offload_params else trained_width
    sharded = [size * shard_width // shards for size in trained]
    whole = [size * (reduce_width if version2 else width) for size in trained]
    was_whole = not first and not setup.sync_each_batch
    before = [0] * units if first else whole if was_whole else sharded
    after = sharded if sync else whole
    changes = finished_after([new - old for new, old in zip(after, before, strict=True)])
    resident = sum(before)
    head_waits = groups.head_gradient * (not was_whole or not version2 or reduce_width != width)
    gradients = [resident + change + head_waits for change in changes[:-1]] + [resident]

    # FSDP2 gathers into one buffer and copies each weight out of it; FSDP1 uses the buffer itself.
    staged = version2 and shards > 1
    entering, forward, backward, gather, reduce = [], [], [], [], []
    last_reduce_input = 0
    for unit in range(units - 1, -1, -1):
        own, held, size = gathered[unit], groups.held[unit], trained[unit]
        previous = gathered[unit - 1] if unit else 0
        # A gather's buffer is freed only once the next unit has been copied out of its own.
        last_buffer = (previous or groups.root * (unit == 1)) * staged
        own_buffer = (own or groups.root * (unit == 0)) * staged
        forward.append(held + own + (own_buffer or last_buffer))
        entering.append(held + own + own_buffer + last_buffer)
        prefetched = previous * (resharded and (shards > 1 or not version2))
        # The loss runs before the head's prefetch, unless the head is in the root. Under FSDP1 each
        # adapter is a unit, and the next block is fetched only after the last of them.
        early = not (version2 and setup.splits_root) if unit == units - 1 else version2 or setup.recipe.full
        backward.append(held + own + prefetched * early + last_reduce_input)
        gather.append(held + own * (1 + (staged and resharded and unit < units - 1)) + last_reduce_input)
        if version2:
            own_gradient = size * width * (not was_whole) - head_waits * (unit == 0)
            copying = own_gradient + size * reduce_width * (sync or (first and reduce_width != width))
            if sync and staged:
                # Then come the reduced shard and its cast. The last gradient is still held: for these, all of it.
                shard = size * (reduce_width + trained_width * (trained_width != reduce_width)) // shards
                copying += shard if unit in (0, units - 1) else max(shard - own_gradient, 0)
            # A tied root has been counted whole up to here, and is resharded before it is reduced.
            reduce.append(held * (unit > 0) + prefetched + copying)
            last_reduce_input = size * reduce_width * sync if size else last_reduce_input * (own == 0)
        else:  # the gradients of a unit's weights are joined into one flat tensor
            reduce.append(held + own + prefetched + 2 * size * width - head_waits * (unit == 0))
    fresh = not was_whole or not version2 or reduce_width != width
    return Pass(
        Held([resident] * units, forward[::-1]),
        Held(gradients, backward[::-1]),
        fresh,
        Held([*gradients[:-1], resident + head_waits], reduce[::-1]),
        Held([resident] * units, entering[::-1]),
        Held(gradients, gather[::-1]),
    )


def footprint(setup: Setup, weights: Weights) -> Footprint:
    widths, shards, groups = setup.recipe.widths, setup.shards, _groups(setup, weights)
    if setup.passes == 1 or setup.sync_each_batch:
        passes = [_pass(setup, groups, setup.passes == 1, True)]
    else:
        passes = [_pass(setup, groups, True, False), _pass(setup, groups, False, True)]
        passes += [_pass(setup, groups, False, False)] * (setup.passes > 2)
    stored = weights.stored_bytes(widths.frozen, widths.trained)
    shard, gradients = stored // shards, weights.trained * widths.trained // shards
    state, host_state = state_bytes(setup, weights, widths.trained)
    temporaries = step_temporaries(setup.optimizer, weights, widths.trained, shards)
    on_gpu = not setup.offload_params
    largest_unit = (
        max(groups.root, *groups.gathered)
        * max(widths.frozen, widths.trained * setup.recipe.full)
        // widths.weights
    )
    resident = shard * on_gpu + weights.scales
    return Footprint(
        weights=resident,
        optimizer=state,
        passes=tuple(passes),
        step_gradients=gradients * on_gpu,
        step_buffers=0,
        step_temporaries=temporaries * on_gpu,
        idle=0,
        inference_buffers=max((passes[0].before_forward or passes[0].forward).buffers),
        # A unit is whole on the GPU, twice, while it is broadcast and cut into shards.
        load=max(resident + 2 * largest_unit, quantising_peak(setup, weights) * _loads_on_gpu(setup)),
        save_buffers=2 * largest_unit,
        host_resident=setup.local_ranks * (host_state + (shard + gradients) * setup.offload_params),
        host_load=_host_load(setup, weights, stored),
        # A full state dict is gathered on rank 0: first the weights, then for a checkpoint the moments.
        host_save=max(stored, weights.optimizer_bytes(setup.optimizer, widths.trained)),
    )


def _loads_on_gpu(setup: Setup) -> bool:
    return setup.recipe.quant is not None and not setup.loads_on_host


def _host_load(setup: Setup, weights: Weights, stored: int) -> int:
    if setup.recipe.quant is not None:
        return setup.local_ranks * quantising_peak(setup, weights) if setup.loads_on_host else stored
    others = 0 if setup.loads_on_one_rank else setup.local_ranks - 1
    offloaded = setup.local_ranks * stored // setup.shards * setup.offload_params
    return stored + others * weights.stored_bytes(setup.loaded_width, setup.loaded_width) + offloaded


def traffic(setup: Setup, weights: Weights, passes: int) -> Traffic:
    model = sum(_gathered_bytes(setup, unit) for unit in weights.units)
    gathers = passes * (1 if setup.strategy == "fsdp-grad-op" else 2)
    syncs = passes if setup.sync_each_batch else 1
    reduced = syncs * weights.trained * setup.reduce_width
    widths = setup.recipe.widths
    shard = weights.stored_bytes(widths.frozen, widths.trained) / setup.shards
    # Under FSDP1 each adapter matrix is a unit of its own.
    adapters = sum(len(unit.trainable) for unit in weights.units) * (
        setup.fsdp_version == 1 and not setup.recipe.full
    )
    units = len(weights.units) + adapters
    return Traffic(
        overlapped=gathers * model + reduced,
        copied=gathers * model + reduced,
        between_nodes=2 * reduced / setup.shards * (setup.shards < setup.ranks),
        host=(gathers * shard + syncs * weights.trained * widths.trained / setup.shards)
        * setup.offload_params,
        collectives=(gathers + syncs) * units,
        hooks=passes * 4 * units,
    )
