"""Key-value caches among a block's arguments, which recomputation would append to a second time."""

from typing import Any

from torch import nn


def is_kv_cache(value: object) -> bool:
    # Known by its methods: its name varies between models and versions, and some pass it by position.
    return hasattr(value, "get_seq_length") and hasattr(value, "update")


def holds_tokens(cache: Any, block: nn.Module) -> bool:
    """Whether the block would read from the cache (a tuned prefix, an earlier chunk) as well as write."""
    indices = (getattr(module, "layer_idx", None) for module in block.modules())
    layer = next((index for index in indices if isinstance(index, int)), 0)
    try:
        return bool(cache.get_seq_length(layer))
    except ValueError:
        # The recurrent layers of a hybrid model have no length of their own.
        return bool(cache.get_seq_length())
