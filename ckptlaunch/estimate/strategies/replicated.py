"""One GPU, and DDP: every rank holds all weights, gradients and optimizer state."""

from operator import add

from ckptlaunch.common.units import MIB
from ckptlaunch.estimate.strategies import host_loading
from ckptlaunch.estimate.strategies.footprint import (
    Footprint,
    FrozenFootprint,
    Gathered,
    HeldPerUnit,
    HostFootprint,
    PassFootprint,
    Traffic,
    sums_of_later_units,
)
from ckptlaunch.estimate.strategies.strategy_settings import (
    StrategySettings,
    model_bytes,
    optimizer_state,
    step_temporaries,
    stepped,
    whole_load_peak,
    whole_moments,
)
from ckptlaunch.estimate.weights import Weights
from ckptlaunch.spec.widths import SINGLE

_BROADCAST_BUFFERS = 2 * 250 * MIB  # DDP copies rank 0's weights out through two buckets
_BUCKET = 25 * MIB


def footprint(settings: StrategySettings, weights: Weights) -> Footprint:
    recipe = settings.recipe
    model = model_bytes(recipe, weights)
    gradients = stepped(settings, weights) * recipe.widths.trained
    state = optimizer_state(settings, weights, recipe.widths.trained)

    buckets = 0  # DDP's, which are as large as the trainable weights
    wrapping = 0  # what DDP holds as it wraps the model
    if settings.strategy.uses_ddp:
        buckets = weights.trained * recipe.widths.trained
        broadcast = min(model, max(_BROADCAST_BUFFERS, weights.largest * recipe.widths.frozen))
        wrapping = max(buckets, broadcast)

    return Footprint(
        weights=model,
        optimizer=state.on_gpu,
        passes=(_fullest_pass(settings, weights, buckets),),
        step_gradients=gradients,
        step_buffers=max(buckets - gradients, 0) if settings.ddp_bucket_view else buckets,
        step_temporaries=step_temporaries(settings, weights),
        idle=buckets,
        gathered=Gathered(),
        save_buffers=0,
        load=max(whole_load_peak(recipe, weights, settings.loaded_width), model + wrapping),
        host=_host(settings, weights),
    )


def _host(settings: StrategySettings, weights: Weights) -> HostFootprint:
    width = settings.recipe.widths.trained
    resident = settings.local_ranks * optimizer_state(settings, weights, width).on_host
    if settings.replicas == 1:  # the optimizer's file is read whole, and then moved
        read = whole_moments(settings, weights, width)
    else:  # tensor by tensor, straight to the card
        read = settings.local_ranks * weights.largest_trained * SINGLE
    return HostFootprint(
        load=host_loading.loading_peak(settings, weights),
        resident=resident,
        step=0,
        save=0 if settings.on_cpu else weights.trained * width,  # rank 0's copy, to write it
        resume=resident + read,
    )


def _fullest_pass(settings: StrategySettings, weights: Weights, buckets: int) -> PassFootprint:
    units = len(weights.units)
    gradients = [unit.trained * settings.recipe.widths.trained for unit in weights.units]
    gradients[0] -= settings.without_gradient * settings.recipe.widths.trained
    # The buckets are a second copy of the gradients, unless the gradients are views into them.
    # Only a synced backward makes them views, so accumulation without sync keeps both.
    always_syncs = settings.passes == 1 or settings.sync_each_batch
    are_views = settings.strategy.uses_ddp and settings.ddp_bucket_view and always_syncs
    buffers = [buckets - sum(gradients) if are_views else buckets] * units

    if are_views or settings.passes > 1:  # all the gradients exist already, and backward adds into them
        held = HeldPerUnit(gradients=[sum(gradients)] * units, buffers=buffers)
        return PassFootprint(forward=held, backward=held, after_backward=held, keeps_gradients=False)
    finished = sums_of_later_units(gradients)
    return PassFootprint(
        forward=HeldPerUnit(gradients=[0] * units, buffers=buffers),
        backward=HeldPerUnit(gradients=finished, buffers=buffers),
        after_backward=HeldPerUnit(gradients=list(map(add, finished, gradients)), buffers=buffers),
        keeps_gradients=True,
    )


def frozen_footprint(settings: StrategySettings, weights: Weights, *, is_reference: bool) -> FrozenFootprint:
    """Every rank loads and holds the whole model."""
    model = model_bytes(settings.recipe, weights)
    return FrozenFootprint(weights=model, host_load=host_loading.loading_peak(settings, weights))


def traffic(settings: StrategySettings, weights: Weights, passes: int) -> Traffic:
    if settings.replicas == 1:
        return Traffic()
    gradients = weights.trained * settings.recipe.widths.trained
    syncs = passes if settings.sync_each_batch else 1
    all_reduce = 2 * gradients
    return Traffic(
        overlapped=all_reduce * (syncs - 1),
        last_backward=all_reduce,
        collectives=syncs * (1 + gradients / _BUCKET),
    )
