"""Run a model's blocks under `torch.compile`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ckptlaunch.runtime.stand_ins import ForwardStandIn


def compile_blocks(blocks: Iterable[nn.Module]) -> None:
    """Call it before the blocks are checkpointed or sharded, so that offload and gathering stay outside the graph."""
    for block in blocks:
        _CompiledForward.put_on(block)


def count_compiled(model: nn.Module) -> int:
    return sum(_CompiledForward.of(module) is not None for module in model.modules())


class _CompiledForward(ForwardStandIn):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _compiled_call(self.__wrapped__, *args, **kwargs)


@torch.compile
def _compiled_call(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """One function for all blocks, so that those that are alike share a graph."""
    return forward(*args, **kwargs)
