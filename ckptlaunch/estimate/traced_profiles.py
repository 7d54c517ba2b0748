"""Profiles for an architecture with no formula, scaled from its trace.

The trace has one batch at three lengths, which fix each figure as a + b × length + c × length². The constant is
copies and gradients of weights; the rest grows with the batch. Where the trace does not tell cases apart, as
for a fused loss or for gradients that are added in place, the larger is taken.
"""

from collections.abc import Sequence

from ckptlaunch.estimate.profile import Profile, Work, of_each_block
from ckptlaunch.estimate.weights import UnitWeights, weights_of
from ckptlaunch.estimate.workload import Workload
from ckptlaunch.models.block_parts import OpaqueBlock
from ckptlaunch.models.trace_protocol import (
    BATCH,
    LENGTHS,
    TracedAdapters,
    TracedPass,
    TraceSetting,
    UnitFigures,
)
from ckptlaunch.spec.widths import HALF, SINGLE, Widths

_KERNELS_PER_BLOCK = 150  # about what a replayed block launches


def traced_profiles(workload: Workload, checkpointed: int, *, training: bool) -> tuple[Profile, ...]:
    passes = _traced_passes(workload)
    _, *block_weights, head_weights = weights_of(workload.recipe).units
    of_kind = {
        kind: _scaled_figures([traced["blocks"][kind] for traced in passes], workload)
        for kind in passes[0]["blocks"]
    }
    embeddings = _embedding_profile(
        workload, shared=_scaled([traced["shared"] for traced in passes], workload)
    )

    def profile(layer: int, *, is_checkpointed: bool) -> Profile:
        block, weights = workload.recipe.shape.blocks[layer], block_weights[layer]
        assert isinstance(block, OpaqueBlock)
        dequantised = weights.largest * workload.recipe.widths.weights if workload.recipe.quant else 0
        figures = of_kind[block.trace_name]
        return _profile(
            workload, figures, weights, dequantised, recomputed=is_checkpointed, training=training
        )

    blocks = of_each_block(workload.recipe.shape, checkpointed, profile)
    figures = _scaled_figures([traced["head"] for traced in passes], workload)
    head = _profile(workload, figures, head_weights, dequantised=0, recomputed=False, training=training)
    return embeddings, *blocks, head._replace(left=_left_by_head(workload))


def _traced_passes(workload: Workload) -> list[TracedPass]:
    """Fetches this workload's trace, and names the others that a search around it will ask for."""
    recipe = workload.recipe
    assert recipe.shape.tracer is not None
    sharded_widths = recipe.widths._replace(weights=HALF, adapters=HALF, autocast=False)
    likely: list[TraceSetting] = []
    for widths in (recipe.widths, sharded_widths):
        for padded in (False, True):
            if (setting := _setting(workload, widths, padded=padded)) not in likely:
                likely.append(setting)
    return recipe.shape.tracer.passes(_setting(workload, recipe.widths, padded=workload.padded), likely)


def _setting(workload: Workload, widths: Widths, *, padded: bool) -> TraceSetting:
    adapters = None
    if lora := workload.recipe.adapters:
        adapters = TracedAdapters(
            rank=lora.rank, targets=list(lora.targets), dropout=lora.dropout, width=widths.adapters
        )
    return TraceSetting(
        weight_width=widths.weights,
        autocast=widths.autocast,
        adapters=adapters,
        attention=workload.attention,
        padded=padded,
    )


def _scaled(at_lengths: Sequence[int], workload: Workload) -> int:
    """A figure at the workload's batch and length, from the parabola through its three traced values."""
    short, middle, long = LENGTHS
    at_short, at_middle, at_long = at_lengths
    step = middle - short
    square = max((at_long - 2 * at_middle + at_short) / (2 * step**2), 0)
    linear = max((at_long - at_middle) / step - square * (long + middle), 0)
    constant = max(at_long - linear * long - square * long**2, 0)
    return int(constant + workload.tokens * (linear + square * workload.length) / BATCH)


def _scaled_figures(at_lengths: Sequence[UnitFigures], workload: Workload) -> UnitFigures:
    return UnitFigures(
        forward_peak=_scaled([figures["forward_peak"] for figures in at_lengths], workload),
        kept=_scaled([figures["kept"] for figures in at_lengths], workload),
        backward_peak=_scaled([figures["backward_peak"] for figures in at_lengths], workload),
        input=_scaled([figures["input"] for figures in at_lengths], workload),
        flops=_scaled([figures["flops"] for figures in at_lengths], workload),
    )


def _profile(
    workload: Workload,
    figures: UnitFigures,
    weights: UnitWeights,
    dequantised: int,
    *,
    recomputed: bool,
    training: bool,
) -> Profile:
    """The profile of a block or the head. The trace is not quantised, so one `dequantised` weight is added."""
    widths = workload.recipe.widths
    recomputation = figures["forward_peak"] + figures["input"]  # beside the gradient of its output
    backward_peak = max(figures["backward_peak"], recomputation) + dequantised
    end_of_backward = weights.trained * widths.weights + 2 * figures["input"]
    return Profile(
        forward_peak=figures["forward_peak"] + dequantised,
        kept=figures["input"] if recomputed else figures["kept"],
        cached=weights.trained * HALF if recomputed and widths.autocast else 0,
        backward_peak=backward_peak,
        backward_peak_with_gradients=max(backward_peak, end_of_backward),
        left=0,
        work=_work(workload, figures, recomputed=recomputed, training=training),
    )


def _work(workload: Workload, figures: UnitFigures, *, recomputed: bool, training: bool) -> Work:
    """The work of a unit, as a number of its forwards."""
    forwards = 1
    if training:
        forwards += 2 if workload.recipe.full else 1  # the gradients of its input, and of its weights
        if recomputed:
            forwards += 1
    work = Work(bytes_written=figures["forward_peak"] * forwards, kernels=_KERNELS_PER_BLOCK)
    widths = workload.recipe.widths
    if widths.weights == SINGLE and not widths.autocast:
        return work._replace(single_flops=figures["flops"] * forwards)
    return work._replace(half_flops=figures["flops"] * forwards)


def _left_by_head(workload: Workload) -> int:
    recipe = workload.recipe
    logits = workload.tokens * recipe.shape.vocab * recipe.widths.weights if workload.keep_logits else 0
    return recipe.tied_gradient_bytes + logits


def _embedding_profile(workload: Workload, *, shared: int) -> Profile:
    """The embeddings are not traced. Their sum, its norm and its dropout may each save a tensor."""
    recipe = workload.recipe
    hidden = workload.hidden_bytes
    saved = 3 * hidden
    table = recipe.shape.vocab * recipe.shape.hidden * recipe.widths.weights
    backward_peak = hidden + table if recipe.trains_embedding else hidden
    return Profile(
        forward_peak=saved + hidden,
        kept=shared + saved if recipe.full else shared,
        cached=0,
        backward_peak=backward_peak,
        backward_peak_with_gradients=backward_peak,
        left=0,
        work=Work(),
    )
