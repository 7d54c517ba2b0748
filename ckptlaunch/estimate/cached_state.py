"""What a model remembers of each sequence while it generates: keys and values, or a recurrent state."""

from functools import lru_cache

from ckptlaunch.models.block_parts import Block, OpaqueBlock, SelfAttention
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.spec.widths import SINGLE

# A trace does not show the state of a linear-attention or state-space layer, so the largest usual one is taken.
_STATE_CHANNELS_PER_HIDDEN = 2
_STATE_SIZE = 256


@lru_cache(maxsize=256)
def cache_bytes(shape: ModelShape, length: int, width: int, *, slides: bool = True) -> int:
    """Of one sequence. With `slides`, a layer with a window keeps only that many positions."""
    return sum(
        layers * _of_block(shape, block, length, width, slides=slides)
        for block, layers in shape.layers_of_kind.items()
    )


def positions_kept(attention: SelfAttention, length: int) -> int:
    return min(length, attention.window or length)


def _of_block(shape: ModelShape, block: Block | OpaqueBlock, length: int, width: int, *, slides: bool) -> int:
    total = 0
    for attention in block.attentions:
        heads = attention.heads
        positions = positions_kept(attention, length) if slides else length
        total += positions * heads.keys * (heads.size + heads.value_size) * width
    if shape.structure is None:
        return total
    if shape.structure["has_own_attention"] and not block.attentions:
        return 2 * length * shape.hidden * width  # as if each query head had its own keys and values
    is_beside_attention = all(each.attentions for each in shape.kinds)
    if shape.kernel_packages and (is_beside_attention or not block.attentions):
        total += _STATE_CHANNELS_PER_HIDDEN * shape.hidden * _STATE_SIZE * SINGLE
    return total
