"""Run each block's MLP on one piece of the sequence at a time, and again in backward."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ckptlaunch.runtime.blocks import find_blocks
from ckptlaunch.runtime.pieces.splitting import split_evenly
from ckptlaunch.runtime.stand_ins import ForwardStandIn
from ckptlaunch.runtime.stock_code import is_stock_class

_SEQUENCE = -2
_MLP_NAMES = ("MLP", "Mlp", "FeedForward", "FFN")
# All that an MLP's code may call besides its own layers. None of these carries anything from token to token.
_TOKEN_BY_TOKEN = frozenset(
    """
    torch nn F functional silu gelu relu sigmoid tanh square pow clamp dropout linear chunk split
    to float dtype type_as contiguous weight bias
    """.split()  # noqa: SIM905
)
# These call more than that, but only across the features of one token.
_REVIEWED = ("BloomMLP", "Gemma3nTextMLP")
_MIXING_LAYERS = (nn.modules.conv._ConvNd, nn.modules.batchnorm._BatchNorm, nn.RNNBase, nn.MultiheadAttention)


def tile_mlps(model: nn.Module, tiles: int) -> int:
    """Tiles the dense MLPs of a model in place, and returns how many there are.

    Classes and state-dict keys are unchanged. Call it before DDP, FSDP or DeepSpeed wraps the model.
    """
    mlps = find_mlps(model)
    for mlp in mlps:
        is_new = _TiledForward.of(mlp) is None
        _TiledForward.put_on(mlp).tiles = tiles
        if is_new:
            vars(mlp)["forward"] = partial(_call_tiled, mlp)
    return len(mlps)


def tiles_in_use(model: nn.Module) -> int:
    stand_ins = filter(None, map(_TiledForward.of, model.modules()))
    return max((each.tiles for each in stand_ins), default=1)


def find_mlps(model: nn.Module) -> list[nn.Module]:
    """The blocks' MLPs that treat each token by itself. A mixture of experts is not one: it balances its tokens."""
    children = (child for block in find_blocks(model) for child in block.children())
    return [child for child in children if _is_dense_mlp(child)]


def _is_dense_mlp(module: nn.Module) -> bool:
    if not type(module).__name__.endswith(_MLP_NAMES):
        return False
    for name, layer in module.named_modules():
        if isinstance(layer, _MIXING_LAYERS) or "expert" in name or "router" in name:
            return False
    is_reviewed = type(module).__name__ in _REVIEWED and is_stock_class(type(module))
    return is_reviewed or _calls_only_what_is_known(module, type(module).forward)


def _calls_only_what_is_known(module: nn.Module, method: Any) -> bool:
    for name in inspect.unwrap(method).__code__.co_names:
        helper = getattr(type(module), name, None)
        if name in _TOKEN_BY_TOKEN:
            continue
        if inspect.isfunction(helper):
            if helper is method or not _calls_only_what_is_known(module, helper):
                return False
        elif not (hasattr(module, name) or hasattr(getattr(module, "config", None), name)):
            return False
    return True


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call_tiled(mlp: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """One function for all MLPs, outside any graph. Otherwise each block and each length would compile anew."""
    return _TiledForward.put_on(mlp)(*args, **kwargs)


class _TiledForward(ForwardStandIn):
    tiles = 1

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Some MLPs are given the residual too, which is cut in the same way.
        are_alike = all(isinstance(each, torch.Tensor) and each.shape == args[0].shape for each in args)
        if self.tiles == 1 or kwargs or not are_alike:
            return self.__wrapped__(*args, **kwargs)
        if not torch.is_grad_enabled() and args[0].shape[_SEQUENCE] == 1:  # it is generating
            return self.__wrapped__(*args)
        tiles = zip(*(split_evenly(each, self.tiles, _SEQUENCE) for each in args), strict=True)
        return torch.cat([self._run(*tile) for tile in tiles], _SEQUENCE)

    def _run(self, *tile: torch.Tensor) -> Any:
        if not torch.is_grad_enabled():
            return self._forward(*tile)
        return checkpoint(self._forward, *tile, use_reentrant=False)

    def _forward(self, *tile: torch.Tensor) -> Any:
        return self.__wrapped__(*(each.contiguous() for each in tile))  # GPT-2's layers take a view
