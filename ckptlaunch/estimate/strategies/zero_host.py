"""What ZeRO keeps in a node's host memory. Every rank writes and reads its own part of a checkpoint."""

from ckptlaunch.estimate.strategies import host_loading, zero
from ckptlaunch.estimate.strategies.footprint import HostFootprint
from ckptlaunch.estimate.strategies.strategy_settings import (
    StrategySettings,
    host_step_width,
    model_bytes,
    optimizer_state,
    pinned_shards,
    stored_bytes,
    whole_moments,
)
from ckptlaunch.estimate.weights import Weights
from ckptlaunch.spec.widths import HALF, SINGLE


def whole_model_footprint(settings: StrategySettings, weights: Weights) -> HostFootprint:
    """Stages 1 and 2."""
    ranks = settings.local_ranks
    width = settings.recipe.widths.trained
    part = zero.partition(settings, weights)
    model = model_bytes(settings.recipe, weights)

    buffers = not_yet_pinned = step = 0
    if settings.optimizer_on_host:
        master_weights = gradients = settings.pinned(part * SINGLE)
        stepped_weights = settings.pinned(part * width)  # on their way back to the card
        accumulated = settings.pinned(part * width) if settings.passes > 1 else 0
        one_gradient = settings.pinned(weights.largest_trained * width)
        buffers = master_weights + gradients + stepped_weights + accumulated + one_gradient
        not_yet_pinned = part * SINGLE
        step = part * host_step_width(settings)
    resident = buffers + optimizer_state(settings, weights, SINGLE).on_host
    loading = host_loading.loading_peak(settings, weights) + _cast_by_engine(settings, weights)

    trained = weights.trained * width
    # To flatten on the host, each rank copies its trained weights there, and then joins the copies.
    flattening = ranks * 2 * trained if settings.zero_flattens_on_host else 0
    # accelerate clones the whole state dict on every rank, and torch.save copies one flat tensor at a time.
    written = 0 if settings.optimizer_on_host else part * SINGLE
    return HostFootprint(
        load=max(loading, flattening, ranks * (buffers + not_yet_pinned)),
        resident=ranks * resident,
        step=ranks * step,
        save=ranks * max(model, written),
        resume=ranks * (resident + max(trained, _own_checkpoint(settings, weights))),
    )


def _cast_by_engine(settings: StrategySettings, weights: Weights) -> int:
    """The 16-bit copies that the ranks make before they move the model, beyond those that they replace."""
    if not settings.cast_by_engine or host_loading.loads_onto_card(settings):
        return 0
    cast = host_loading.unquantised_bytes(settings, weights) * HALF // settings.loaded_width
    replaced = 0 if settings.shares_loaded_weights else host_loading.copied_bytes(settings, weights)
    return settings.local_ranks * max(cast - replaced, 0)


def _own_checkpoint(settings: StrategySettings, weights: Weights) -> int:
    """One rank's file of master weights and moments, read whole. An offloaded optimizer adopts the moments."""
    master_weights = zero.partition(settings, weights) * SINGLE
    if settings.optimizer_on_host:
        return master_weights
    return master_weights + whole_moments(settings, weights, SINGLE) // settings.shards


def sharded_model_footprint(settings: StrategySettings, weights: Weights) -> HostFootprint:
    """Stage 3."""
    recipe = settings.recipe
    ranks = settings.local_ranks
    part = zero.partition(settings, weights)
    sub_group = zero.largest_sub_group(settings, weights)
    in_one_buffer = settings.pinned(part * recipe.widths.trained)

    buffers = not_yet_pinned = step = shards = 0
    if settings.optimizer_on_host:
        master_weights = fp32_gradients = _pinned_sub_groups(settings, weights)
        buffers = master_weights + fp32_gradients + in_one_buffer  # the last collects the gradients
        not_yet_pinned = sub_group * SINGLE
        step = sub_group * host_step_width(settings)
    if settings.weights_on_host:
        # The trained shards are then copied into one buffer, and torch keeps their first places for reuse.
        shards = pinned_shards(settings, weights)
        buffers += shards + in_one_buffer
    resident = buffers + optimizer_state(settings, weights, SINGLE).on_host
    loading = ranks * shards + partitioned_loading_peak(settings, weights)

    # Rank 0 collects the weights, and copies fused experts apart to write them.
    separated = weights.fused * recipe.widths.trained if recipe.full else 0
    gathered = stored_bytes(recipe, weights) + separated
    written = 0 if settings.optimizer_on_host else ranks * sub_group * SINGLE
    return HostFootprint(
        load=max(loading, ranks * (buffers + not_yet_pinned)),
        resident=ranks * resident,
        step=ranks * step,
        save=max(gathered, written),
        resume=ranks * (resident + _own_checkpoint(settings, weights)),
    )


def _pinned_sub_groups(settings: StrategySettings, weights: Weights) -> int:
    """A rank's partition in fp32, pinned sub-group by sub-group. Any of them may be as large as the largest."""
    part = zero.partition(settings, weights)
    filled, rest = divmod(part, max(zero.options(settings).sub_group_size, 1))
    largest = zero.largest_sub_group(settings, weights)
    by_sub_group = filled * settings.pinned(largest * SINGLE) + settings.pinned(rest * SINGLE)
    most_that_rounding_makes = part * SINGLE if settings.on_cpu else 2 * part * SINGLE
    return min(by_sub_group, most_that_rounding_makes)


def partitioned_loading_peak(settings: StrategySettings, weights: Weights) -> int:
    """Under zero.Init the checkpoint stays mapped, and only fused experts are copies, in its own dtype."""
    if settings.escapes_zero_init:
        return host_loading.loading_peak(settings, weights)
    stored_width = HALF if settings.recipe.shape.stored_dtype in ("bf16", "fp16") else SINGLE
    being_fused = weights.largest_in_a_block if weights.fused else 0
    readers = 1 if settings.zero3_reads_on_one_rank else settings.local_ranks
    on_its_way_to_the_card = weights.largest * settings.recipe.widths.weights
    return readers * ((weights.fused + being_fused) * stored_width + on_its_way_to_the_card)
