"""What one pass holds at each moment, from the profiles of its units.

The units are the embeddings, each block and the head, in that order, and every list here and in the
strategies has one entry for each.
"""

from functools import lru_cache
from itertools import accumulate, groupby
from operator import add
from typing import NamedTuple

from ckptlaunch.estimate.profile import (
    Profile,
    Work,
    block_profile,
    embedding_profile,
    head_profile,
    hidden_bytes,
)
from ckptlaunch.estimate.traced_profiles import traced_profiles
from ckptlaunch.estimate.workload import Workload

CHECKPOINTS_IN_FLIGHT = 2  # the most that `runtime.offload` holds on the GPU


class Activations(NamedTuple):
    profiles: tuple[Profile, ...]
    under_forward: list[int]  # what the other units hold during a unit's forward
    under_backward: list[int]
    gradient: int  # of the hidden states, handed from unit to unit
    tied_gradient: int  # the head's share of a tied weight's gradient, which waits for the embedding's
    work: Work
    offloaded: int  # checkpoints that are moved to the host


@lru_cache(maxsize=256)
def profiles_of(workload: Workload, checkpointed: int, training: bool = True) -> tuple[Profile, ...]:
    """The first `checkpointed` blocks are the ones checkpointed: their memory would be held longest."""
    recipe = workload.recipe
    if recipe.shape.decoder is None:
        return traced_profiles(workload, checkpointed, training)
    blocks = recipe.shape.blocks
    # With frozen embeddings the first block's input needs no gradient, so that block saves less.
    first = recipe.trains_embedding or checkpointed > 0 or not training
    profiles: list[Profile] = []
    for (block, recomputed, needs_grad), run in groupby(
        (block, index < checkpointed, first or index > 0) for index, block in enumerate(blocks)
    ):
        profiles += [block_profile(workload, block, recomputed, needs_grad, training)] * len(list(run))
    return embedding_profile(workload, training), *profiles, head_profile(workload, training)


def _shared(workload: Workload, checkpointed: int) -> tuple[int, int]:
    """Bytes that all blocks share, in forward and in backward: the batch, rotary tables and masks."""
    shape, width = workload.recipe.shape, workload.recipe.widths.weights
    batch = 3 * 8 * workload.tokens  # input ids, labels and their shifted copy, as int64
    if shape.decoder is None:
        return batch, batch
    rotary = 2 * workload.length * shape.decoder.rotary_dim * (4 if shape.decoder.rotary == "fp32" else width)
    kinds = sum(workload.has_mask(window) for window in {block.window for block in shape.kinds})
    rows = workload.tokens if workload.padded or workload.attention == "eager" else workload.length
    masks = kinds * rows * workload.length * (width if workload.attention == "eager" else 1)
    return batch + rotary + masks, batch + rotary + masks * (checkpointed > 0)


@lru_cache(maxsize=256)
def activations_of(workload: Workload, checkpointed: int, offload: bool, fsdp1: bool) -> Activations:
    profiles = profiles_of(workload, checkpointed)
    hidden, blocks = hidden_bytes(workload), len(profiles) - 2
    kept, left = [profile.kept for profile in profiles], [profile.left for profile in profiles]
    in_forward, in_backward = _shared(workload, checkpointed)

    # The last block's input is needed again at once, so it is never moved.
    offloaded = min(checkpointed, blocks - 1) if offload else 0
    for unit in range(1, offloaded + 1):
        kept[unit] -= hidden
    in_flight = hidden * min(offloaded, CHECKPOINTS_IN_FLIGHT)

    if fsdp1 and workload.reentrant and not workload.recipe.full:
        # FSDP1's hooks on frozen weights keep each block's input and its gradient until backward ends.
        for unit in range(1, checkpointed + 1):
            left[unit] += 2 * hidden

    cached = [profile.cached for profile in profiles]
    if offloaded or not (checkpointed or workload.recipe.widths.weights == 4):
        cached[1] += hidden  # the model holds the embeddings' output until its forward ends
    under_forward = list(accumulate(map(add, kept[:-1], cached), initial=in_forward + in_flight))
    before = accumulate(kept[:-1], initial=in_backward + in_flight)
    after = list(accumulate(left[:0:-1], initial=0))[::-1]
    work = Work(*map(sum, zip(*(profile.work for profile in profiles), strict=True)))
    recipe = workload.recipe
    tied = recipe.shape.vocab * recipe.shape.hidden * recipe.widths.weights * (recipe.tied and recipe.full)
    return Activations(profiles, under_forward, list(map(add, before, after)), hidden, tied, work, offloaded)


@lru_cache(maxsize=256)
def inference_peak(workload: Workload) -> int:
    """The most that a pass without gradients holds."""
    profiles = profiles_of(workload, 0, training=False)
    return (
        _shared(workload, 0)[0] + hidden_bytes(workload) + max(profile.forward_peak for profile in profiles)
    )
