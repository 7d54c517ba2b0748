"""What a node's host memory holds while `from_pretrained` runs, under every strategy that loads the whole model.

transformers reads the checkpoint on every rank. A weight that it can use as it is stored stays mapped from the
file, and the kernel may drop those pages, so they are not counted. One that it converts, fuses, quantises or
dequantises is a copy. Each rank has its own, unless `ckptlaunch run` makes them share it (`runtime/lean_loading.py`).
"""

from ckptlaunch.estimate.dequantising_cost import dequantising_bytes
from ckptlaunch.estimate.strategies.strategy_settings import StrategySettings
from ckptlaunch.estimate.weights import Weights
from ckptlaunch.job.choices import CALIBRATED_QUANTS
from ckptlaunch.spec.widths import SINGLE

_LOADING_THREADS = 4  # transformers', each with a weight in hand
_FUSING_COPIES = 2  # the experts are stacked, and the stacks are then joined
_CPU_QUANTISING_COPIES = 4  # in fp32: the weight, its scaled values, those clamped, and their codes


def loading_peak(settings: StrategySettings, weights: Weights) -> int:
    """The most that a node holds until the model is handed to its strategy."""
    if loads_onto_card(settings):
        return settings.local_ranks * _on_the_way_to_the_card(settings, weights)
    copies = 1 if settings.shares_loaded_weights else settings.local_ranks
    afterwards = settings.local_ranks * _made_by_peft(settings, weights)
    # The last of a fused weight's forms is the weight itself.
    fused = min(weights.fused, weights.largest_in_a_block) * settings.loaded_width
    in_the_making = _in_the_making(settings, weights) - copies * fused
    return copies * copied_bytes(settings, weights) + max(in_the_making, afterwards)


def loads_onto_card(settings: StrategySettings) -> bool:
    """Whether each weight goes straight to the GPU, as it does by default under bitsandbytes."""
    quant = settings.recipe.quant
    if quant is None or quant.method in CALIBRATED_QUANTS:
        return False
    return not settings.loads_on_host and not settings.on_cpu


def copied_bytes(settings: StrategySettings, weights: Weights) -> int:
    """The weights of one loaded model that are not mapped from the checkpoint."""
    quantised = weights.packed + weights.scales if settings.recipe.quant else 0
    if _converts(settings):
        return unquantised_bytes(settings, weights) + quantised
    return weights.fused * settings.loaded_width + quantised


def unquantised_bytes(settings: StrategySettings, weights: Weights) -> int:
    """The checkpoint's weights that are not packed, as they are loaded."""
    elements = weights.trained if settings.recipe.full else weights.frozen
    return elements * settings.loaded_width


def _converts(settings: StrategySettings) -> bool:
    shape = settings.recipe.shape
    return shape.stored_dtype != settings.loaded_dtype or shape.is_traced  # which may rearrange any weight


def _in_the_making(settings: StrategySettings, weights: Weights) -> int:
    """What the ranks hold, beside the finished weights, of the one that each is working on."""
    of_a_block = _making_a_blocks_weight(settings, weights)
    if not (settings.shares_loaded_weights and _converts(settings)):
        return settings.local_ranks * of_a_block
    vocabulary_matrix = weights.units[0].largest * settings.loaded_width  # one rank at a time makes it
    return max(vocabulary_matrix, of_a_block) + (settings.local_ranks - 1) * of_a_block


def _making_a_blocks_weight(settings: StrategySettings, weights: Weights) -> int:
    largest = weights.largest_in_a_block
    converted = largest * settings.loaded_width if _converts(settings) else 0
    until_it_is_shared = converted if settings.shares_loaded_weights else 0
    fusing = _FUSING_COPIES * largest * settings.loaded_width if weights.fused else 0
    if settings.recipe.quant is None:
        dequantising = dequantising_bytes(settings.recipe, weights, settings.loaded_width)
        return max(until_it_is_shared, fusing) + dequantising
    if settings.quantises_on_card:
        return max(converted, weights.largest_packed, fusing)
    elements = weights.largest_packed * 8 // settings.recipe.quant.bits
    return max(_CPU_QUANTISING_COPIES * elements * SINGLE, fusing)


def _on_the_way_to_the_card(settings: StrategySettings, weights: Weights) -> int:
    """torch converts a weight on the host before it sends it."""
    if not _converts(settings):
        return 0
    threads = 1 if settings.shares_loaded_weights else _LOADING_THREADS
    in_hand = sorted((unit.largest for unit in weights.units), reverse=True)[:threads]
    return sum(in_hand) * settings.loaded_width


def _made_by_peft(settings: StrategySettings, weights: Weights) -> int:
    """One rank's adapters, and the fp32 copy that the k-bit upcast makes of the frozen weights."""
    if settings.recipe.full:
        return 0
    upcast = weights.frozen if settings.recipe.widths.frozen > settings.loaded_width else 0
    return (weights.trained + upcast) * SINGLE
