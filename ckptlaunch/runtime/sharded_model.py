"""A model whose weights are spread over the ranks, and the way back to whole ones."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from ckptlaunch.runtime.host_copies import Weights, send_from_rank_zero

_WRAPPED_UNDER = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")


class ShardedModel:
    """Make it before `Accelerator.prepare`, while the model's shapes and ties still show."""

    def __init__(self, accelerator: Any, model: nn.Module) -> None:
        self.accelerator = accelerator
        self.inner = model
        self.prepared: nn.Module = model
        self._shapes: dict[str, torch.Size] = {}
        self._tied_to: dict[str, str] = {}
        self._prefixes: dict[int, str] = {}
        first_names: dict[int, str] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self._shapes[_plain(name)] = getattr(parameter, "ds_shape", parameter.shape)
            self._tied_to[_plain(name)] = first_names.setdefault(id(parameter), _plain(name))

    def was_prepared_as(self, prepared: nn.Module) -> None:
        self.prepared = prepared
        self._prefixes = {id(wrapper): "" for wrapper in prepared.modules()}
        for name, module in self.inner.named_modules():
            self._prefixes[id(module)] = f"{_plain(name)}." if _plain(name) else ""

    def includes(self, module: object) -> bool:
        return id(module) in self._prefixes

    def gather(self, receivers: list[int]) -> Weights:
        """The whole weights on the host of each receiver, and nothing elsewhere. Every rank must call it."""
        if type(self.prepared).__name__ == "DeepSpeedEngine":
            engine: Any = self.prepared
            gathered = engine._zero3_consolidated_16bit_state_dict()  # whatever its config allows
        else:
            gathered = self.accelerator.get_state_dict(self.prepared)
        weights = {_plain(name): value for name, value in (gathered or {}).items()}
        del gathered  # so that each tensor is freed once it has been sent
        if receivers != [0]:
            weights = send_from_rank_zero(weights, receivers, self.accelerator.device)
        return {name: weights.get(self._tied_to.get(name, name), value) for name, value in weights.items()}

    def part_for(self, module: nn.Module, weights: Weights) -> Weights:
        """The weights of one of the model's modules, named as its own `state_dict` names them."""
        prefix = self._prefixes[id(module)]
        return OrderedDict(
            (name.removeprefix(prefix), value) for name, value in weights.items() if name.startswith(prefix)
        )

    def has_shards_in(self, saved: object) -> bool:
        """Whether something that is about to be saved holds the sharded model, or pieces under its weights' names."""
        if isinstance(saved, nn.Module):
            return self.includes(saved)
        if isinstance(saved, list | tuple):
            return any(map(self.has_shards_in, saved))
        if not isinstance(saved, Mapping):
            return False
        return any(self._is_shard(name, value) or self.has_shards_in(value) for name, value in saved.items())

    def _is_shard(self, name: object, value: object) -> bool:
        if not isinstance(name, str) or not isinstance(value, torch.Tensor):
            return False
        shape = self._shapes.get(_plain(name)) or self._shapes.get(_plain(name).removeprefix("module."))
        if shape is None:
            return False
        is_flattened = value.ndim == 1 and value.numel() < shape.numel()
        return isinstance(value, DTensor) or is_flattened


def cut_like(weights: Mapping[str, Any], own: Mapping[str, Any]) -> Weights:
    """Cuts whole weights into the shards that FSDP2 keeps on this rank. No rank waits for another."""
    cut = dict(weights)
    for name, value in weights.items():
        shard = own.get(name)
        if isinstance(shard, DTensor) and not isinstance(value, DTensor):
            cut[name] = distribute_tensor(value, shard.device_mesh, shard.placements, src_data_rank=None)
    return cut


def _plain(name: str) -> str:
    """A module's or a weight's name, without the steps that wrappers add."""
    return ".".join(step for step in name.split(".") if step not in _WRAPPED_UNDER)
