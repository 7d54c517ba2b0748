"""FSDP1 (`FullyShardedDataParallel`): the buffers that come and go as each unit is gathered, run and reduced.

A unit's weights are views into one flat parameter, which is the all-gather's own output. The embeddings and
the head are both in the root.
"""

from ckptlaunch.estimate.strategies import fsdp, replicated
from ckptlaunch.estimate.strategies.footprint import Footprint, FrozenFootprint, Traffic
from ckptlaunch.estimate.strategies.fsdp import UnitBuffers, Wrapping
from ckptlaunch.estimate.strategies.strategy_settings import StrategySettings
from ckptlaunch.estimate.weights import Weights

_REFERENCE_UNITS_GATHERED = 4  # an allowance, in units of the average size: it is wrapped block by block


def _buffers(settings: StrategySettings, wrapping: Wrapping, unit: int) -> UnitBuffers:
    weights = wrapping.gathered[unit]
    is_first = unit == 0
    is_head = unit == len(wrapping.gathered) - 1

    # Backward prefetches the unit that comes next, unless that has stayed gathered.
    prefetched = 0 if is_first or settings.strategy.keeps_gathered_weights else wrapping.gathered[unit - 1]
    # Each adapter is a unit of its own, and the next block is fetched only after the last of them.
    prefetches_late = not settings.recipe.full and not is_head

    gradients = wrapping.trained[unit] * settings.recipe.gradient_width
    flat_gradient = gradients  # into which those are joined
    if is_first:
        gradients -= wrapping.head_gradient_in_root  # that one is among the pass's gradients already
    return UnitBuffers(
        before_forward=weights,
        forward=weights,
        before_backward=weights,
        backward=weights if prefetches_late else weights + prefetched,
        after_backward=weights + prefetched + gradients + flat_gradient,
    )


def footprint(settings: StrategySettings, weights: Weights) -> Footprint:
    wrapping = fsdp.wrap(settings, weights, root_holds_both_ends=True)
    head = len(weights.units) - 1
    # A block's buffers follow from these figures, and most blocks are alike.
    blocks = list(zip(wrapping.gathered, wrapping.gathered[1:head], wrapping.trained[1:head], strict=False))
    one_of_each = {block: unit for unit, block in enumerate(blocks, start=1)}
    of_block = {block: _buffers(settings, wrapping, unit) for block, unit in one_of_each.items()}
    first, last = (_buffers(settings, wrapping, unit) for unit in (0, head))
    buffers = [first, *map(of_block.__getitem__, blocks), last]
    whole_width = settings.recipe.gradient_width
    passes = [
        fsdp.pass_footprint(
            settings, wrapping, accumulation, buffers, whole_width=whole_width, keeps_gradients=True
        )
        for accumulation in fsdp.accumulations(settings)
    ]
    return fsdp.footprint(settings, weights, wrapping, passes)


def frozen_footprint(settings: StrategySettings, weights: Weights, *, is_reference: bool) -> FrozenFootprint:
    if not is_reference:
        return replicated.frozen_footprint(settings, weights, is_reference=False)
    gathered = _REFERENCE_UNITS_GATHERED * fsdp.whole_bytes(settings, weights) // len(weights.units)
    return fsdp.reference_footprint(settings, weights, gathered=gathered)


def traffic(settings: StrategySettings, weights: Weights, passes: int) -> Traffic:
    adapter_units = 0 if settings.recipe.full else weights.trainable_tensors
    return fsdp.traffic(settings, weights, passes, wrapped_units=len(weights.units) + adapter_units)
