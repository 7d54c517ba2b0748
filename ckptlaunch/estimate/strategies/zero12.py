"""ZeRO stages 1 and 2. Every rank holds the whole model, and a part of the fp32 master weights and moments.

Gradients are copied into buckets and all-reduced, and a rank keeps its partition of them. Stage 2 does so in
every pass. Stage 1 accumulates whole gradients, and reduces them in the step's last pass.
"""

from functools import lru_cache

from ckptlaunch.estimate.recipe import Recipe
from ckptlaunch.estimate.strategies import replicated, zero, zero_host
from ckptlaunch.estimate.strategies.footprint import (
    Footprint,
    FrozenFootprint,
    Gathered,
    HeldPerUnit,
    PassFootprint,
    Traffic,
)
from ckptlaunch.estimate.strategies.strategy_settings import (
    StrategySettings,
    model_bytes,
    optimizer_state,
    whole_load_peak,
)
from ckptlaunch.estimate.weights import Weights
from ckptlaunch.spec.widths import SINGLE


def footprint(settings: StrategySettings, weights: Weights) -> Footprint:
    recipe = settings.recipe
    width = recipe.widths.trained
    model = model_bytes(recipe, weights)
    state = optimizer_state(settings, weights, SINGLE)
    stepped_on_gpu = 0 if settings.optimizer_on_host else zero.partition(settings, weights)  # elements

    master_weights = fp32_gradient = stepped_on_gpu * SINGLE
    # A 16-bit gradient partition and its flat copy stand beside the fp32 one, and go before the optimizer runs.
    narrow_gradients = 2 * stepped_on_gpu * width if width < SINGLE else 0
    optimizer_temporaries = stepped_on_gpu * zero.step_temporary_width(settings)
    making_master_weights = model + stepped_on_gpu * width + master_weights  # from a clone of the partition

    return Footprint(
        weights=model,
        optimizer=state.on_gpu + master_weights,
        passes=(_last_pass(settings, weights),),
        step_gradients=0,
        step_buffers=0,
        step_temporaries=fp32_gradient + max(optimizer_temporaries, narrow_gradients),
        idle=0,
        gathered=Gathered(),
        save_buffers=0,
        load=max(whole_load_peak(recipe, weights, settings.loaded_width), making_master_weights),
        host=zero_host.whole_model_footprint(settings, weights),
    )


def _last_pass(settings: StrategySettings, weights: Weights) -> PassFootprint:
    """The step's last pass, which is its fullest."""
    width = settings.recipe.widths.trained
    capacity = zero.options(settings).reduce_bucket_size
    reduced_in = zero.reduced_buckets(settings.recipe, capacity)
    part = zero.partition(settings, weights)
    reducing = _reduction_peaks(settings.recipe, capacity, part, settings.reduce_width)
    units = len(weights.units)
    head = units - 1

    bucket_buffers = _bucket_buffers(settings)
    partition = 0 if settings.optimizer_on_host else part * width  # this rank's part of the reduced gradients
    found_whole = settings.passes > 1 and not settings.strategy.shards_gradients
    from_earlier_passes = 0
    if settings.passes > 1:
        from_earlier_passes = weights.trained * width if found_whole else partition
    # The buffers are made at the first gradient, and released only by a pass that reduces.
    buffers_at_start = bucket_buffers if found_whole else 0
    forward = HeldPerUnit(gradients=[from_earlier_passes] * units, buffers=[buffers_at_start] * units)

    gradients, buffers, gradients_after, buffers_after = ([0] * units for _ in range(4))
    own_partition = 0  # this pass's, which is made at its first reduction
    for index in reversed(range(units)):
        unit = weights.units[index]
        buckets = reduced_in[index]
        new_partition = partition - own_partition if buckets else 0

        if index == head:  # its peak is in the loss, which is over before its first gradient comes
            gradients[index] = from_earlier_passes
            buffers[index] = buffers_at_start
        else:
            # A gradient too large for a bucket waits, whole, until the next one arrives.
            has_oversized = index > 0 and unit.largest_trained > capacity
            gradients[index] = from_earlier_passes + own_partition + new_partition
            buffers[index] = bucket_buffers + (unit.largest_trained * width if has_oversized else 0)

        if found_whole:
            from_earlier_passes -= unit.trained * width
        gradients_after[index] = from_earlier_passes + own_partition
        buffers_after[index] = bucket_buffers + max(reducing[index], new_partition)
        own_partition += new_partition

    return PassFootprint(
        forward=forward,
        backward=HeldPerUnit(gradients=gradients, buffers=buffers),
        after_backward=HeldPerUnit(gradients=gradients_after, buffers=buffers_after),
        keeps_gradients=False,
    )


def _bucket_buffers(settings: StrategySettings) -> int:
    """The buffers that gradients are copied into. To overlap, one fills while another is reduced."""
    options = zero.options(settings)
    if not options.contiguous_gradients:
        return 0
    count = 2 if options.overlap_comm else 1
    return count * options.reduce_bucket_size * settings.recipe.widths.trained


@lru_cache(maxsize=16)
def _reduction_peaks(recipe: Recipe, capacity: int, part: int, reduce_width: int) -> list[int]:
    return [
        _reduction_bytes(buckets, capacity, part, recipe.widths.trained, reduce_width)
        for buckets in zero.reduced_buckets(recipe, capacity)
    ]


def _reduction_bytes(
    buckets: list[zero.Bucket], capacity: int, part: int, width: int, reduce_width: int
) -> int:
    """The most that reducing one unit's buckets takes beside the buffers. A rank's partition has `part` elements."""
    most = 0
    for bucket in buckets:
        spans_ranks = bucket.start // part != (bucket.start + bucket.elements - 1) // part
        flattened_slices = bucket.elements * width if spans_ranks else 0
        cast = bucket.elements * reduce_width if reduce_width != width else 0
        most = max(most, flattened_slices + cast)
        # A gradient too large for a bucket is reduced where it is. A unit's are counted together.
        if bucket.elements > capacity:
            most += bucket.elements * width
    return most


def frozen_footprint(settings: StrategySettings, weights: Weights, *, is_reference: bool) -> FrozenFootprint:
    """These stages shard nothing that a frozen model has."""
    return replicated.frozen_footprint(settings, weights, is_reference=is_reference)


def traffic(settings: StrategySettings, weights: Weights, passes: int) -> Traffic:
    syncs = passes if settings.strategy.shards_gradients else 1
    buckets = zero.buckets_per_pass(settings, weights)
    gradients = weights.trained * settings.reduce_width
    all_reduced = 2 * gradients * syncs
    # All but the last bucket of a pass can be reduced beside its backward.
    hidden = all_reduced * (1 - 1 / buckets) if zero.options(settings).overlap_comm else 0.0
    stepped_weights = weights.trained * settings.recipe.widths.trained  # all-gathered after the step
    return Traffic(
        overlapped=hidden * (1 - 1 / syncs),
        last_backward=hidden / syncs,
        exposed=stepped_weights + all_reduced - hidden,
        copied=syncs * 3 * gradients,
        host=zero.optimizer_host_traffic(settings, weights, passes),
        collectives=syncs * buckets + 1,
        hooks=passes * weights.trainable_tensors,
    )
