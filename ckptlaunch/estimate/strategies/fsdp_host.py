"""What FSDP keeps in a node's host memory. The node is the one with rank 0, which gathers what is saved."""

from collections import Counter

from ckptlaunch.estimate.strategies import host_loading
from ckptlaunch.estimate.strategies.footprint import HostFootprint
from ckptlaunch.estimate.strategies.strategy_settings import (
    StrategySettings,
    host_step_width,
    model_bytes,
    optimizer_state,
    pinned_shards,
    pinned_tensors,
    stored_bytes,
    whole_moments,
)
from ckptlaunch.estimate.weights import Weights
from ckptlaunch.spec.widths import SINGLE


def footprint(settings: StrategySettings, weights: Weights) -> HostFootprint:
    ranks = settings.local_ranks
    width = settings.recipe.widths.trained
    moments = ranks * optimizer_state(settings, weights, width).on_host
    all_moments = whole_moments(settings, weights, width)

    load = _load(settings, weights)
    resident = moments
    step = 0
    if settings.weights_on_host:
        shards, gradients = (ranks * size for size in _pinned_shards_and_gradients(settings, weights))
        load += shards + ranks * _not_yet_pinned(settings, weights)
        kept_for_reuse = 0 if settings.on_cpu else gradients  # as torch does with all pinned memory
        resident += shards + kept_for_reuse
        step = gradients - kept_for_reuse + ranks * _step(settings, weights)

    if settings.saves_shards:
        resuming = _copied_shards(settings, weights, all_moments)
        save = max(resuming, _final_weights_from_shards(settings, weights))
    else:
        resuming = _resuming(settings, weights, all_moments)
        save = max(_saved_weights(settings, weights), all_moments)
    return HostFootprint(load=load, resident=resident, step=step, save=save, resume=resident + resuming)


def _load(settings: StrategySettings, weights: Weights) -> int:
    recipe = settings.recipe
    load = host_loading.loading_peak(settings, weights)
    if settings.fsdp_zeroes_other_ranks:
        mapped = host_loading.unquantised_bytes(settings, weights) - host_loading.copied_bytes(
            settings, weights
        )
        load += (settings.local_ranks - 1) * mapped
    # accelerate makes FSDP2's fp32 master weights before it shards them.
    if settings.fsdp_version == 2 and recipe.full and recipe.widths.trained > settings.loaded_width:
        upcasting_ranks = 1 if settings.fsdp2_upcasts_on_one_rank else settings.local_ranks
        load += upcasting_ranks * weights.trained * SINGLE
    return load


def _not_yet_pinned(settings: StrategySettings, weights: Weights) -> int:
    """One rank's shards as they come from rank 0. Quantised weights are not sent, and are pinned one by one."""
    if settings.recipe.quant or settings.on_cpu:
        return 0
    return stored_bytes(settings.recipe, weights) // settings.shards


def _resuming(settings: StrategySettings, weights: Weights, all_moments: int) -> int:
    """A checkpoint has the weights and then the moments. Each file is read whole, and shards are cut from it."""
    ranks = settings.local_ranks
    whole_weights = _state_dict(settings, weights, trained_only=True)
    if settings.fsdp_version == 2:  # rank 0 reads, and every rank collects its shards on the host
        whole = max(whole_weights, all_moments)
        being_sent = weights.largest_trained * settings.recipe.widths.trained
        return whole + ranks * (whole // settings.shards + being_sent)
    new_shards = ranks * all_moments // settings.shards if settings.weights_on_host else 0
    return max(ranks * whole_weights, all_moments + new_shards)


def _copied_shards(settings: StrategySettings, weights: Weights, all_moments: int) -> int:
    """To write or read a sharded checkpoint, each rank has a copy of its weights, and then of its moments."""
    whole = max(_state_dict(settings, weights, trained_only=False), all_moments)
    in_the_files_buffer = weights.largest * max(settings.recipe.widths.trained, settings.recipe.widths.frozen)
    return settings.local_ranks * (whole + in_the_files_buffer) // settings.shards


def _final_weights_from_shards(settings: StrategySettings, weights: Weights) -> int:
    """Under FSDP2, `run` gathers the trained model into a file, one weight at a time, and maps that."""
    if settings.fsdp_version == 1:
        return _saved_weights(settings, weights)
    return max(weights.largest * settings.recipe.widths.trained, _separated_experts(settings, weights))


def _pinned_shards_and_gradients(settings: StrategySettings, weights: Weights) -> tuple[int, int]:
    """One rank's. FSDP2 pins each weight's shard. FSDP1 pins each unit's, and a gradient for it even if frozen."""
    widths = settings.recipe.widths
    if settings.fsdp_version == 1:
        shards = pinned_tensors(settings, _flat_parameters(settings, weights), 1)
        return shards, shards
    kinds = Counter(weights.units).items()
    gradients = sum(count * pinned_tensors(settings, unit.trainable, widths.trained) for unit, count in kinds)
    return pinned_shards(settings, weights), gradients


def _flat_parameters(settings: StrategySettings, weights: Weights) -> list[int]:
    """The bytes of each of FSDP1's units: the root with both ends, the blocks, and each adapter."""
    widths = settings.recipe.widths
    if settings.recipe.full:
        sizes = [unit.trained * widths.trained for unit in weights.units]
        adapters = []
    else:
        sizes = [unit.frozen * widths.frozen + unit.packed for unit in weights.units]
        adapters = [size * widths.trained for unit in weights.units for size in unit.trainable]
    return [sizes[0] + sizes[-1], *sizes[1:-1], *adapters]


def _step(settings: StrategySettings, weights: Weights) -> int:
    """One rank's temporaries: a gradient that is being added to an earlier pass's, or the optimizer's own."""
    width = settings.recipe.widths.trained
    largest = weights.largest_trained
    if settings.fsdp_version == 1 and settings.recipe.full:
        largest = max(_flat_parameters(settings, weights)) // width
    arriving_width = width if settings.passes > 1 else 0
    return largest // settings.shards * max(arriving_width, host_step_width(settings))


def _state_dict(settings: StrategySettings, weights: Weights, *, trained_only: bool) -> int:
    """A whole state dict. A tied matrix is gathered under both of its names."""
    recipe = settings.recipe
    if trained_only and not recipe.full:
        return weights.trained * recipe.widths.trained
    width = recipe.widths.trained if recipe.full else recipe.widths.frozen
    tied = recipe.shape.vocab * recipe.shape.hidden * width if recipe.tied else 0
    return model_bytes(recipe, weights) + tied


def _saved_weights(settings: StrategySettings, weights: Weights) -> int:
    """The whole model is gathered even to save adapters."""
    return _state_dict(settings, weights, trained_only=False) + _separated_experts(settings, weights)


def _separated_experts(settings: StrategySettings, weights: Weights) -> int:
    """To be written, fused experts are copied apart, all at once."""
    recipe = settings.recipe
    return weights.fused * recipe.widths.trained if recipe.full else 0
