"""DeepSpeed's ZeRO. Stage 1 shards fp32 master weights and moments, 2 the gradients too, 3 the weights too."""

from itertools import accumulate

from ckptlaunch.estimate.strategies.footprint import (
    Footprint,
    Held,
    Pass,
    Setup,
    Traffic,
    quantising_peak,
    state_bytes,
)
from ckptlaunch.estimate.weights import Unit, Weights
from ckptlaunch.libraries.zero_settings import ZeroSettings

_CHECKPOINT_SHARD = 5 * 10**9  # the file that each rank reads at a time under zero.Init


def _settings(setup: Setup) -> ZeroSettings:
    assert setup.zero is not None
    return setup.zero


def _flushes(weights: Weights, bucket: int) -> list[list[tuple[int, int, int]]]:
    """For each unit, the buckets that its gradients cause to be reduced: (first element, elements, tensors).

    Elements are numbered in backward order. A bucket is reduced when the next gradient would overfill it,
    and the last one when backward ends.
    """
    flushes: list[list[tuple[int, int, int]]] = []
    start = filled = tensors = 0
    for unit in reversed(weights.units):
        flushes.append([])
        for size in reversed(unit.trainable):
            if filled and filled + size > bucket:
                flushes[-1].append((start, filled, tensors))
                start, filled, tensors = start + filled, 0, 0
            filled, tensors = filled + size, tensors + 1
    flushes[-1].append((start, filled, tensors))
    return flushes[::-1]


def _stage12_pass(setup: Setup, weights: Weights) -> Pass:
    """Gradients are copied into buckets, all-reduced, and this rank's part of them is kept."""
    zero, width, units = _settings(setup), setup.recipe.widths.trained, len(weights.units)
    bucket, part = zero.reduce_bucket_size, -(-weights.trained // setup.ranks)
    buckets = bucket * width * (1 + zero.overlap_comm) * zero.contiguous_gradients
    partition = 0 if setup.offload_optimizer else part * width
    # From earlier passes, stage 2 holds its partition. Stage 1 holds whole gradients, which its last pass reduces.
    whole = setup.passes > 1 and setup.strategy == "zero1"
    earlier = at_start = weights.trained * width if whole else partition * (setup.passes > 1)
    # A gradient too large for a bucket waits, whole, until the next one arrives.
    waiting = [
        buckets + width * max((size for size in unit.trainable if size > bucket), default=0)
        for unit in weights.units
    ]
    waiting[0] = buckets
    gradients, reduced, reducing = [], [], []
    held = 0
    for unit, flushes in zip(reversed(weights.units), reversed(_flushes(weights, bucket)), strict=True):
        # The partition is made at the first reduction. The loss is over by the time that the head causes one.
        gradients.append(earlier + (partition if flushes and unit is not weights.units[-1] else held))
        earlier -= unit.trained * width * whole
        temporaries = 0
        for start, size, _ in flushes:
            # Slices for several ranks are flattened into a copy, and cast if they are reduced in another dtype.
            flattened = width * (start // part != (start + size - 1) // part)
            temporaries = max(
                temporaries, size * (flattened + setup.reduce_width * (setup.reduce_width != width))
            )
            temporaries += size * width * (size > bucket)  # too large for a bucket, so reduced where it is
        last = unit is weights.units[0]
        reducing.append(buckets + max(temporaries, partition * bool(flushes) * (held == 0)))
        reduced.append(earlier + held)
        if flushes and not last:
            held = partition
    return Pass(
        # Buckets are made at the first gradient, and released only by a pass that reduces.
        Held([at_start] * units, [buckets * whole] * units),
        Held(gradients[::-1], [*waiting[:-1], buckets * whole]),
        False,
        Held(reduced[::-1], reducing[::-1]),
    )


def _stage3_pass(setup: Setup, weights: Weights, resident_gradients: int, bucket_bytes: int) -> Pass:
    """Every module that runs prefetches a little more, so the prefetch runs ahead until `max_live_parameters`."""
    zero, widths, units = _settings(setup), setup.recipe.widths, weights.units
    prefetched = zero.stage3_max_live_parameters * (zero.stage3_prefetch_bucket_size > 0)
    # Weights that backward will need within `max_reuse_distance` elements are not released at all.
    ahead = max(prefetched, zero.stage3_max_reuse_distance // 2)
    gathers = setup.ranks > 1 or setup.offload_params
    # bitsandbytes keeps a view of each gathered 4-bit weight for backward, which releasing cannot free.
    viewed = weights.packed

    def gathered_bytes(still_needed: int, unit: Unit) -> int:
        return bucket_bytes + (min(still_needed, ahead + unit.largest) * widths.weights + viewed) * gathers

    unviewed = [unit.frozen + unit.trained for unit in units]
    unviewed[0] *= setup.recipe.tied or setup.recipe.trains_embedding  # otherwise backward never needs it
    whole = sum(unviewed)
    forward = [gathered_bytes(whole, unit) for unit in units]
    live = list(map(gathered_bytes, accumulate(unviewed), units))
    reducing = []
    for flushes, gathered in zip(_flushes(weights, zero.reduce_bucket_size), live, strict=True):
        temporaries = 0
        for _, size, tensors in flushes:
            outside = size * widths.trained * (size > zero.reduce_bucket_size)
            cast = (
                size
                * setup.reduce_width
                * (size > zero.reduce_bucket_size and setup.reduce_width != widths.trained)
            )
            temporaries = max(temporaries, outside + cast + size * setup.reduce_width * (tensors > 1))
        reducing.append(gathered + temporaries)
    gradients = [resident_gradients] * len(units)
    return Pass(Held(gradients, forward), Held(gradients, live), False, Held(gradients, reducing))


def footprint(setup: Setup, weights: Weights) -> Footprint:
    zero, widths, ranks = _settings(setup), setup.recipe.widths, setup.ranks
    stored, part = weights.stored_bytes(widths.frozen, widths.trained), -(-weights.trained // ranks)
    state, host_state = state_bytes(setup, weights, 4)
    on_gpu, stage3 = not setup.offload_optimizer, setup.strategy == "zero3"
    temporaries = 4 * max(setup.optimizer.foreach_temporaries, setup.optimizer.tensor_temporaries)
    # On the host: master weights, an fp32 gradient, and a 16-bit copy each of the weights and the gradients.
    host = host_state + part * (4 + 4 + 2 * widths.trained) * setup.offload_optimizer
    if stage3:
        resident = stored // ranks * (not setup.offload_params) + weights.scales
        gradients, bucket = (
            part * widths.trained * on_gpu,
            zero.reduce_bucket_size * setup.reduce_width * zero.contiguous_gradients,
        )
        one_pass = _stage3_pass(setup, weights, gradients, bucket)
        group = min(part, zero.sub_group_size + weights.largest_trained // ranks)  # stepped at a time
        step = group * (4 + max(temporaries, widths.trained)) * on_gpu
        gathered = max(one_pass.forward.buffers) - bucket
        quantised = setup.recipe.quant is not None
        load = (
            quantising_peak(setup, weights)
            if quantised and not setup.loads_on_host
            else resident + 2 * weights.largest * setup.loaded_width
        )
        host += stored // ranks * setup.offload_params
        host_load = (
            quantising_peak(setup, weights)
            if quantised
            else min(stored, _CHECKPOINT_SHARD) + stored // ranks * setup.offload_params
        )
    else:
        resident, gradients, bucket, gathered = stored + weights.scales, 0, 0, 0
        one_pass = _stage12_pass(setup, weights)
        # The 16-bit partition and its flat copy stand beside the fp32 gradient, and go before the optimizer runs.
        step = part * (4 + max(temporaries, 2 * widths.trained * (widths.trained < 4))) * on_gpu
        load, host_load = (
            max(quantising_peak(setup, weights), resident + part * (4 + widths.trained) * on_gpu),
            stored,
        )
    master = 0 if stage3 and widths.trained == 4 else 4 * part  # stage 3 steps fp32 shards in place
    return Footprint(
        weights=resident,
        optimizer=state + master * on_gpu,
        passes=(one_pass,),
        step_gradients=gradients,
        step_buffers=bucket,
        step_temporaries=step,
        idle=gradients + bucket,
        inference_buffers=gathered,
        load=load,
        save_buffers=weights.largest * widths.weights * stage3,
        host_resident=setup.local_ranks * host,
        host_load=setup.local_ranks * host_load,
        host_save=stored,  # rank 0 collects the 16-bit weights
    )


def traffic(setup: Setup, weights: Weights, passes: int) -> Traffic:
    zero, widths = _settings(setup), setup.recipe.widths
    gradients, trained = weights.trained * setup.reduce_width, weights.trained * widths.trained
    buckets = 1 + weights.trained / max(zero.reduce_bucket_size, weights.largest_trained, 1)
    to_host = (passes + 1) * trained / setup.ranks * setup.offload_optimizer
    tensors = sum(len(unit.trainable) for unit in weights.units)
    if setup.strategy == "zero3":
        stored = weights.stored_bytes(widths.frozen, widths.trained)
        modules = sum(len(block.linears) + 4 for block in setup.recipe.shape.blocks) + tensors * (
            not setup.recipe.full
        )
        return Traffic(
            overlapped=passes * (2 * stored + gradients),
            copied=passes * (2 * stored + 2 * gradients),
            host=to_host + 2 * passes * stored / setup.ranks * setup.offload_params,
            collectives=passes * (2 * modules + buckets),
            hooks=passes * (4 * modules + tensors),
        )
    # Stages 1 and 2 all-reduce each bucket, and after the step all-gather the updated weights.
    syncs = passes if setup.strategy == "zero2" else 1
    reduced = 2 * gradients * syncs
    hidden = reduced * zero.overlap_comm * (1 - 1 / buckets)
    return Traffic(
        overlapped=hidden * (1 - 1 / syncs),
        last_backward=hidden / syncs,
        exposed=trained + reduced - hidden,
        copied=syncs * 3 * gradients,
        host=to_host,
        collectives=syncs * buckets + 1,
        hooks=passes * tensors,
    )
