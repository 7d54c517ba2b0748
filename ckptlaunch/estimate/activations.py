"""The activations that one pass holds at each moment, put together from the profiles of its units."""

from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate
from operator import add, mul
from typing import NamedTuple

from ckptlaunch.estimate.folding import Fold, fold_of
from ckptlaunch.estimate.profile import (
    Profile,
    Work,
    block_profile,
    embedding_profile,
    head_profile,
    of_each_block,
    total_work,
)
from ckptlaunch.estimate.recipe import Recipe
from ckptlaunch.estimate.replay.ops import BOOL, INT64
from ckptlaunch.estimate.replay.projections import rotary_table_width
from ckptlaunch.estimate.strategies.footprint import Inference, sums_of_later_units
from ckptlaunch.estimate.weights import weights_of
from ckptlaunch.estimate.workload import Workload
from ckptlaunch.spec.widths import HALF, SINGLE

CHECKPOINTS_IN_FLIGHT = 2  # the most that `runtime.offload` adds on the GPU to overlap its copies


class Activations(NamedTuple):
    """Each list has one figure for each slot of the fold. That of a gap means nothing."""

    fold: Fold

    # What the other units hold while a unit runs.
    others_in_forward: list[int]
    others_in_backward: list[int]

    # What the unit itself holds, at the moments that a strategy's `PassFootprint` has too.
    before_forward: list[int]
    forward: list[int]
    before_backward: list[int]
    backward: list[int]  # where each weight gradient is taken away as it is made
    backward_with_gradients: list[int]  # where they stay until the unit's backward ends
    after_backward: list[int]

    kept_output: int  # the logits, where the loop holds the model's output from one pass to the next
    kept_by_head: int  # for its backward


@lru_cache(maxsize=256)
def profiles_of(workload: Workload, checkpointed: int, *, training: bool) -> tuple[Profile, ...]:
    """The profile in each slot. The first `checkpointed` blocks are checkpointed, as they hold memory longest."""
    workload = _as_replayed(workload, training=training)
    # Each part is keyed by what it reads, so that a search replays it once for all that differs only in the rest.
    at_the_head = workload._replace(mlp_tiles=1, padded=False)
    workload = workload._replace(loss="none", keep_logits=False, completion=0)
    shape = workload.recipe.shape
    if shape.tracer is None:
        return _by_formula(workload, at_the_head, checkpointed, training=training)
    from ckptlaunch.estimate import traced_profiles as traced

    of_units = traced.traced_profiles if shape.is_traced else _by_formula
    first, *rest = of_units(workload, at_the_head, checkpointed, training=training)
    if workload.images and shape.vision:  # the tower counts as part of the embeddings
        tower = traced.tower_profile(workload, checkpointed=checkpointed > 0, training=training)
        first = traced.in_turn([tower, first])
    return first, *rest


def _by_formula(
    workload: Workload, at_the_head: Workload, checkpointed: int, *, training: bool
) -> tuple[Profile, ...]:
    recipe = workload.recipe

    def profile(layer: int, *, is_checkpointed: bool) -> Profile:
        block = recipe.shape.blocks[layer]
        return block_profile(
            workload, block, checkpointed=is_checkpointed, input_needs_grad=True, training=training
        )

    blocks = of_each_block(recipe.shape, checkpointed, profile)
    # With frozen embeddings the first block's input needs no gradient, so that block saves less.
    # Checkpointing turns that gradient on.
    if training and not recipe.trains_embedding and not checkpointed and not workload.images:
        first = recipe.shape.blocks[0]
        blocks[0] = block_profile(workload, first, checkpointed=False, input_needs_grad=False, training=True)
    return (
        embedding_profile(workload, training=training),
        *blocks,
        head_profile(at_the_head, training=training),
    )


def _as_replayed(workload: Workload, *, training: bool) -> Workload:
    """Blanks what a replay does not read, so that strategies which differ only in that share their profiles."""
    in_passes = workload.recipe.widths._replace(frozen=0, trained=0)  # these two are widths at rest
    return workload._replace(
        recipe=workload.recipe._replace(widths=in_passes),
        linears_save_inputs=workload.linears_save_inputs and training,
    )


@lru_cache(maxsize=256)
def work_of(workload: Workload, checkpointed: int, *, training: bool) -> Work:
    counts = fold_of(workload.recipe.shape, checkpointed).counts
    return total_work(profiles_of(workload, checkpointed, training=training), counts)


def offloaded_checkpoints(workload: Workload, checkpointed: int) -> int:
    """How many checkpoints activation offload moves to the host. The last block's is needed again at once."""
    return min(checkpointed, workload.recipe.shape.layers - 1)


@lru_cache(maxsize=256)
def activations_of(
    workload: Workload, checkpointed: int, *, offloaded: int, overlaps: bool, under_fsdp1: bool
) -> Activations:
    profiles = profiles_of(workload, checkpointed, training=True)
    hidden = workload.hidden_bytes
    tied_gradient = workload.recipe.tied_gradient_bytes
    head = profiles[-1]
    kept_output = head.left - tied_gradient if workload.keep_logits else 0

    fold = fold_of(workload.recipe.shape, checkpointed)
    kept = [profile.kept for profile in profiles]
    for slot in range(1, bisect_right(fold.units, offloaded)):
        kept[slot] -= hidden
    in_flight = hidden * min(offloaded, CHECKPOINTS_IN_FLIGHT) if overlaps else 0

    cached = [profile.cached for profile in profiles]
    # The model holds the embeddings' output until its forward ends. The first block has counted it already
    # if that is its checkpoint, or if its norm saved it, which it does with fp32 states as it needs no copy.
    first_block_keeps_input = checkpointed > 0 or workload.recipe.widths.weights == SINGLE
    if offloaded or not first_block_keeps_input:
        cached[1] += hidden

    left = [profile.left for profile in profiles]
    if under_fsdp1 and workload.reentrant and not workload.recipe.full:
        # FSDP1's hooks on frozen weights keep each block's input and its gradient until backward ends.
        for slot in range(1, bisect_right(fold.units, checkpointed)):
            left[slot] += 2 * hidden

    if fold.gaps:
        kept, cached, left = (list(map(mul, each, fold.counts)) for each in (kept, cached, left))

    masks = _mask_bytes(workload)
    always = _batch_and_rotary_bytes(workload) + in_flight
    masks_for_recomputing = masks if checkpointed else 0
    kept_by_earlier = accumulate(kept[:-1], initial=always + masks_for_recomputing)

    # `hidden` stands for a unit's input in forward, and for the gradient that it gets or gives in backward.
    after_backward = [profile.left + hidden for profile in profiles]
    after_backward[0] = -tied_gradient  # the embeddings finish it, and from then on the strategy counts it
    others_in_forward = list(accumulate(map(add, kept[:-1], cached), initial=always + masks))
    if workload.loss == "tiled_divergence":  # the model's forward has ended by then, and autocast with it
        others_in_forward[-1] -= sum(cached[:-1])
    return Activations(
        fold=fold,
        others_in_forward=others_in_forward,
        others_in_backward=list(map(add, kept_by_earlier, sums_of_later_units(left))),
        before_forward=[kept_output] + [kept_output + hidden] * (len(profiles) - 1),
        forward=[kept_output + profile.forward_peak for profile in profiles],
        before_backward=[profile.kept + hidden for profile in profiles],
        backward=[profile.backward_peak for profile in profiles],
        backward_with_gradients=[profile.backward_peak_with_gradients for profile in profiles],
        after_backward=after_backward,
        kept_output=kept_output,
        kept_by_head=head.kept,
    )


@lru_cache(maxsize=256)
def inference_of(workload: Workload) -> Inference:
    *blocks, head = (profile.forward_peak for profile in profiles_of(workload, 0, training=False))
    embedded = workload.hidden_bytes  # the model holds it until its forward ends
    casts = 0 if workload.adapters_are_off else _cached_casts(workload.recipe)
    shared = _batch_and_rotary_bytes(workload) + _mask_bytes(workload) + embedded + casts
    return Inference(
        between_blocks=shared + workload.hidden_bytes, in_blocks=shared + max(blocks), at_head=shared + head
    )


def inference_peak(workload: Workload) -> int:
    return max(inference_of(workload))


def _cached_casts(recipe: Recipe) -> int:
    """Autocast's 16-bit copies of the blocks' weights. It keeps that of any weight that could be trained.

    Nobody freezes a reference or a teacher, so that is all of theirs.
    """
    widths = recipe.widths
    if not widths.autocast:
        return 0
    if recipe.adapters:
        return weights_of(recipe).trained * HALF if widths.adapters == SINGLE else 0
    runs_in_inference_mode = recipe.scores and not recipe.full  # a reward model, for which nothing is kept
    if widths.weights == HALF or recipe.quant or runs_in_inference_mode:
        return 0
    kinds = recipe.shape.layers_of_kind.items()
    return HALF * sum(layers * linear.parameters for block, layers in kinds for linear in block.linears)


def _batch_and_rotary_bytes(workload: Workload) -> int:
    batch = 3 * workload.tokens * INT64  # input ids, labels and their shifted copy
    weight_width = workload.recipe.widths.weights
    rotary_rows = {
        attention.heads.rotary_size * rotary_table_width(attention, weight_width)
        for attention in workload.recipe.shape.attentions
    }
    return batch + 2 * workload.length * sum(rotary_rows)  # cosines and sines


def _mask_bytes(workload: Workload) -> int:
    """The attention masks that the blocks share: one for each size of window that needs one."""
    windows = {attention.window for attention in workload.recipe.shape.attentions}
    masks = len([window for window in windows if workload.has_mask(window)])
    if workload.attention == "eager":
        return masks * workload.tokens * workload.length * workload.recipe.widths.weights
    rows = workload.tokens if workload.padded else workload.length  # without padding, one serves the batch
    return masks * rows * workload.length * BOOL
