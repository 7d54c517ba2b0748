"""A block's arguments, taken apart so that the tensors can be stored elsewhere and put back."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class _Gap:
    position: int


def take_tensors(arguments: Any) -> tuple[Any, list[torch.Tensor]]:
    """A copy of the containers with a gap for each tensor, and the distinct tensors in order."""
    tensors: list[torch.Tensor] = []
    positions: dict[int, int] = {}

    def take(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        # A tensor passed twice must come back as one: attention layers test `query is key`.
        if id(value) not in positions:
            positions[id(value)] = len(tensors)
            tensors.append(value)
        return _Gap(positions[id(value)])

    return _map_leaves(take, arguments), tensors


def put_tensors(outline: Any, tensors: Sequence[torch.Tensor]) -> Any:
    return _map_leaves(lambda value: tensors[value.position] if isinstance(value, _Gap) else value, outline)


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    # Other types, subclasses included, may not be rebuilt from their items, so they are passed on whole.
    kind = type(value)
    if kind in (tuple, list):
        return kind(_map_leaves(function, item) for item in value)
    if kind in (dict, OrderedDict):
        return kind((key, _map_leaves(function, item)) for key, item in value.items())
    if isinstance(value, tuple) and hasattr(kind, "_make"):
        return kind._make(_map_leaves(function, item) for item in value)
    return function(value)
