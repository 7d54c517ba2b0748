"""Tell which of a model's blocks are alike, so that one trace serves them all."""

from collections.abc import Hashable, Mapping, Sequence

from torch import nn


def kinds_of(blocks: Sequence[nn.Module], layer_types: Sequence[str]) -> dict[nn.Module, str]:
    """Names each block's kind after the number of the first block that is like it."""
    firsts: dict[Hashable, int] = {}
    kinds = {}
    for layer, block in enumerate(blocks):
        layer_type = layer_types[layer] if layer < len(layer_types) else None
        kinds[block] = str(firsts.setdefault((layer_type, *map(_traits, block.modules())), layer))
    return kinds


def first_of_each(kinds: Mapping[nn.Module, str]) -> dict[str, nn.Module]:
    """The block that is traced for each kind."""
    firsts: dict[str, nn.Module] = {}
    for block, kind in kinds.items():
        firsts.setdefault(kind, block)
    return firsts


def _traits(module: nn.Module) -> Hashable:
    """What may change a module's code or its sizes. Most numbers are left out, since many are the layer's own."""
    switches = (
        (name, value)
        for name, value in vars(module).items()
        if value is None or isinstance(value, bool | str) or (isinstance(value, int) and _is_switch(name))
    )
    shapes = (weight.shape for weight in module.parameters(recurse=False))
    return type(module), *switches, *shapes


def _is_switch(name: str) -> bool:
    return name.startswith(("use_", "is_", "has_")) or any(word in name for word in ("window", "ratio"))
