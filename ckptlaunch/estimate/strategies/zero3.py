"""ZeRO stage 3. Weights, gradients and optimizer state are all sharded, and weights are gathered by module."""

from functools import lru_cache
from itertools import accumulate, repeat
from operator import add

from ckptlaunch.estimate.recipe import Recipe
from ckptlaunch.estimate.strategies import zero, zero_host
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
    model_bytes,
    optimizer_state,
    pinned_shards,
    stored_bytes,
    whole_load_peak,
)
from ckptlaunch.estimate.weights import Weights
from ckptlaunch.spec.widths import SINGLE

_OTHER_MODULES_PER_BLOCK = 4  # beside its linear layers
_HOOKS_PER_MODULE = 4  # before and after its forward and its backward


def footprint(settings: StrategySettings, weights: Weights) -> Footprint:
    recipe = settings.recipe
    width = recipe.widths.trained
    options = zero.options(settings)
    stored = stored_bytes(recipe, weights)
    shard = stored // settings.shards
    shard_on_host = shard if settings.weights_on_host else 0
    resident = shard - shard_on_host + weights.scales
    state = optimizer_state(settings, weights, SINGLE)

    stepped_on_gpu = 0 if settings.optimizer_on_host else zero.partition(settings, weights)  # elements
    master_weights = stepped_on_gpu * SINGLE if width < SINGLE else 0  # fp32 shards are stepped in place
    gradient_partition = stepped_on_gpu * width  # allocated once, and kept
    bucket_buffer = options.reduce_bucket_size * settings.reduce_width if options.contiguous_gradients else 0

    # The step takes one sub-group at a time: its fp32 gradient, beside a copy of it or the optimizer's temporaries.
    sub_group = min(stepped_on_gpu, zero.largest_sub_group(settings, weights))
    step_temporaries = sub_group * (SINGLE + max(zero.step_temporary_width(settings), width))

    load = resident + 2 * weights.largest * settings.loaded_width  # one weight is whole while it is cut up
    if settings.escapes_zero_init:  # it is whole on the GPU until the engine shards it
        load = whole_load_peak(recipe, weights, settings.loaded_width)

    one_pass = _pass(settings, weights, gradient_partition, bucket_buffer)
    in_forward = [size - bucket_buffer for size in one_pass.forward.buffers]
    in_a_pass = Inference(in_blocks=max(in_forward[:-1]), at_head=in_forward[-1])
    return Footprint(
        weights=resident,
        optimizer=state.on_gpu + master_weights,
        passes=(one_pass,),
        step_gradients=gradient_partition,
        step_buffers=bucket_buffer,
        step_temporaries=step_temporaries,
        idle=gradient_partition + bucket_buffer,
        gathered=Gathered(
            after_backward=in_a_pass,
            first_pass=in_a_pass,
            later_passes=in_a_pass,
            whole_model=stored,
            one_weight=weights.largest * recipe.widths.weights,
        ),
        save_buffers=weights.largest * recipe.widths.weights,
        load=load,
        host=zero_host.sharded_model_footprint(settings, weights),
    )


def _pass(
    settings: StrategySettings, weights: Weights, gradient_partition: int, bucket_buffer: int
) -> PassFootprint:
    capacity = zero.options(settings).reduce_bucket_size
    gathered_in_forward, gathered_in_backward = _gathered_weights(settings, weights)
    backward = [bucket_buffer + gathered for gathered in gathered_in_backward]
    reducing = _reduction_peaks(settings.recipe, capacity, settings.reduce_width)
    after_backward = list(map(add, backward, reducing))
    gradients = [gradient_partition] * len(weights.units)
    return PassFootprint(
        forward=HeldPerUnit(
            gradients=gradients, buffers=[bucket_buffer + size for size in gathered_in_forward]
        ),
        backward=HeldPerUnit(gradients=gradients, buffers=backward),
        after_backward=HeldPerUnit(gradients=gradients, buffers=after_backward),
        keeps_gradients=False,
    )


def _gathered_weights(settings: StrategySettings, weights: Weights) -> tuple[list[int], list[int]]:
    """The bytes that are gathered during each unit's forward, and during its backward."""
    recipe = settings.recipe
    options = zero.options(settings)
    if settings.shards == 1 and not settings.weights_on_host:  # the shard is the whole weight
        return [0] * len(weights.units), [0] * len(weights.units)

    # Every module that runs prefetches a little more, so the prefetch runs ahead until it meets its limit.
    prefetched = options.stage3_max_live_parameters if options.stage3_prefetch_bucket_size > 0 else 0
    # Weights that backward will need within the reuse distance are not released at all.
    not_released = options.stage3_max_reuse_distance // 2
    beside_running_module = max(prefetched, not_released)
    # bitsandbytes keeps a view of each gathered 4-bit weight for backward, which releasing cannot free.
    never_freed = weights.packed

    elements = [unit.frozen + unit.trained for unit in weights.units]
    if not recipe.tied and not recipe.trains_embedding:
        elements[0] = 0  # backward never needs the embeddings
    whole_model = sum(elements)

    width = recipe.widths.weights
    limits = [beside_running_module + unit.largest for unit in weights.units]
    if settings.zero3_loses_its_trace:
        return _without_a_trace(weights, limits, width, never_freed)
    backward_still_needs = accumulate(elements)  # a unit, and those before it
    in_forward = [held * width + never_freed for held in map(min, repeat(whole_model), limits)]
    in_backward = [held * width + never_freed for held in map(min, backward_still_needs, limits)]
    return in_forward, in_backward


def _without_a_trace(
    weights: Weights, limits: list[int], width: int, never_freed: int
) -> tuple[list[int], list[int]]:
    """Likewise where the order of modules that it has learnt is at best that of one forward pass.

    It then knows of no later use, so it releases each weight at once, and in backward it prefetches nothing.
    """
    later = sums_of_later_units([unit.frozen + unit.trained for unit in weights.units])
    running = [unit.largest for unit in weights.units]
    in_forward = [held * width + never_freed for held in map(min, map(add, running, later), limits)]
    return in_forward, [held * width + never_freed for held in running]


@lru_cache(maxsize=16)
def _reduction_peaks(recipe: Recipe, capacity: int, reduce_width: int) -> list[int]:
    """For each unit, the most that reducing one of its buckets takes."""
    width = recipe.widths.trained
    return [
        max([_reduction_bytes(bucket, capacity, width, reduce_width) for bucket in buckets], default=0)
        for buckets in zero.reduced_buckets(recipe, capacity)
    ]


def _reduction_bytes(bucket: zero.Bucket, capacity: int, width: int, reduce_width: int) -> int:
    """What reducing one bucket takes beside the bucket buffer."""
    in_reduce_width = bucket.elements * reduce_width
    if bucket.tensors > 1:
        return in_reduce_width  # their copy, ordered by rank for the reduce-scatter
    if bucket.elements <= capacity:
        return 0
    oversized_gradient = bucket.elements * width  # it is reduced where it is
    cast = in_reduce_width if reduce_width != width else 0
    return oversized_gradient + cast


def frozen_footprint(settings: StrategySettings, weights: Weights, *, is_reference: bool) -> FrozenFootprint:
    """TRL gives every frozen model an engine of its own, which shards and offloads as the trained one's does."""
    model = model_bytes(settings.recipe, weights)
    shard = model // settings.shards
    running = weights.largest * settings.recipe.widths.weights
    on_host = settings.local_ranks * pinned_shards(settings, weights) if settings.weights_on_host else 0
    return FrozenFootprint(
        weights=0 if settings.weights_on_host else shard,
        gathered=Inference(in_blocks=2 * running, at_head=running),  # as much again is prefetched
        fetched=model,
        host_resident=on_host,
        host_load=on_host + zero_host.partitioned_loading_peak(settings, weights),
    )


def traffic(settings: StrategySettings, weights: Weights, passes: int) -> Traffic:
    recipe = settings.recipe
    gathered = 2 * stored_bytes(recipe, weights)  # for forward, and again for backward
    gradients = weights.trained * settings.reduce_width
    kinds = recipe.shape.layers_of_kind.items()
    modules = sum((len(block.linears) + _OTHER_MODULES_PER_BLOCK) * layers for block, layers in kinds)
    if not recipe.full:
        modules += weights.trainable_tensors  # each adapter matrix is a module
    fetched_shards = passes * gathered / settings.shards if settings.weights_on_host else 0
    return Traffic(
        overlapped=passes * (gathered + gradients),
        copied=passes * (gathered + 2 * gradients),
        host=zero.optimizer_host_traffic(settings, weights, passes) + fetched_shards,
        collectives=passes * (2 * modules + zero.buckets_per_pass(settings, weights)),
        hooks=passes * (_HOOKS_PER_MODULE * modules + weights.trainable_tensors),
    )
