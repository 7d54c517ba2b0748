"""Run a model once, cutting it at its blocks so that each unit is recorded alone. Like blocks run only once."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ckptlaunch.weightless.block_kinds import first_of_each
from ckptlaunch.weightless.hollow import hollow_like
from ckptlaunch.weightless.known_parts import KnownParts
from ckptlaunch.weightless.unit_log import Log, Recorder


@dataclass
class Logs:
    """One pass at one length."""

    outside: list[Log] = field(default_factory=list)  # before, between and after the blocks
    blocks: dict[str, Log] = field(default_factory=dict)
    order: list[str] = field(default_factory=list)
    shared: dict[int, int] = field(default_factory=dict)  # bytes, by the address of their storage


class UnitByUnit:
    """`kinds` has the kind of each block, and `weights` those that are outside all blocks."""

    def __init__(
        self, recorder: Recorder, parts: KnownParts, kinds: Mapping[nn.Module, str], weights: list[Any]
    ) -> None:
        self.logs = Logs()
        self._recorder = recorder
        self._parts = parts
        self._kinds = kinds
        self._weights = weights
        self._results: dict[str, Any] = {}  # of the first block of each kind
        self._handed_on: set[int] = set()  # the addresses of their further results

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        for block in self._kinds:
            vars(block)["forward"] = partial(self._block, block)
        try:
            yield
        finally:
            for block in self._kinds:
                del vars(block)["forward"]

    def cut(self, output: torch.Tensor, others: Any = ()) -> None:
        """Ends a unit that is no block."""
        self.logs.outside.append(self._recorder.finish(output, _tensors(others), self._weights))

    def _block(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self._parts.block is not None:  # one block runs inside another
            return type(block).forward(block, *args, **kwargs)
        name = None if args else next(key for key, value in kwargs.items() if isinstance(value, torch.Tensor))
        x, *args_after = args or [kwargs.pop(name or "")]
        is_first = not self.logs.order
        self.cut(x, others=(args_after, kwargs) if is_first else ())
        kind = self._kinds[block]
        self.logs.order.append(kind)
        if kind not in self._results:
            self._results[kind] = self._record(
                first_of_each(self._kinds)[kind], kind, x, name, args_after, kwargs
            )
        result = self._results[kind]
        if isinstance(result, torch.Tensor):
            return self._recorder.start(like=result)
        return type(result)([self._recorder.start(like=result[0]), *result[1:]])

    def _record(
        self, block: nn.Module, kind: str, like: Any, name: str | None, args: Any, kwargs: Any
    ) -> Any:
        """Records a block. Gives tensors like its results, which keep nothing of it alive."""
        args = list(map(self._cut_off, args))
        kwargs = {key: self._cut_off(value) for key, value in kwargs.items()}
        x = self._recorder.start(like)
        self._parts.block = block
        forward = partial(type(block).forward, block)
        result = forward(*args, **{name: x}, **kwargs) if name else forward(x, *args, **kwargs)
        self._parts.block = None
        output = result if isinstance(result, torch.Tensor) else result[0]
        result = tree_map_only(torch.Tensor, hollow_like, result)
        self.logs.blocks[kind] = self._recorder.finish(output, (), list(block.parameters()))
        self._note_shared(_tensors((args, kwargs)))
        self._handed_on |= {tensor.data_ptr() for tensor in _tensors(result)[1:]}
        return result

    def _cut_off(self, argument: Any) -> Any:
        """Ends backward at a further input that needs a gradient, and counts the sum of that and each part of it."""
        if not isinstance(argument, torch.Tensor) or not argument.requires_grad:
            return argument
        storage = argument.untyped_storage()
        self.logs.shared[storage.data_ptr()] = 2 * storage.nbytes()
        return hollow_like(argument).requires_grad_()

    def _note_shared(self, arguments: list[torch.Tensor]) -> None:
        """Counts what earlier blocks handed on, and the masks of attention that the estimator does not know."""
        masks = self._parts.masks if self._parts.has_own_attention else {}
        for tensor in arguments:
            if tensor.data_ptr() in self._handed_on or tensor.data_ptr() in masks:
                self.logs.shared[tensor.data_ptr()] = tensor.untyped_storage().nbytes()


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
