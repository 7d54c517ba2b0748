"""List a model's weights, by the block that holds them and by what PEFT can do with them."""

import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ckptlaunch.common import patching
from ckptlaunch.libraries.versions import installed, installed_has
from ckptlaunch.models.trace_protocol import Weights
from ckptlaunch.models.vision import is_in_tower
from ckptlaunch.runtime.blocks import find_blocks


class WeightLists:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.blocks = find_blocks(model)
        self.embedding = model.get_input_embeddings()
        if not self.blocks or getattr(getattr(self.embedding, "weight", None), "ndim", 0) != 2:
            raise ValueError("it has no list of blocks over one token embedding")
        head = model.get_output_embeddings()
        fits_the_embedding = isinstance(head, nn.Linear) and head.weight.shape == self.embedding.weight.shape
        self.head = head if fits_the_embedding else None

        self._paths = {module: path for path, module in model.named_modules()}
        self._block_of = {module: block for block in self.blocks for module in block.modules()}
        self._old_names = _old_names(model.config.model_type)
        self.linears = {
            module: self._linear(module) for module in self._paths if isinstance(module, nn.Linear | Conv1D)
        }
        self._adaptable: dict[nn.Module, dict[int, dict[str, Any]]] = {}

    def _names(self, module: nn.Module, leaf: str = "") -> dict[str, str]:
        """Its name, which in a block starts there, and its whole path with a gap for the first number in it."""
        path = ".".join(filter(None, (self._paths[module], leaf)))
        block = self._block_of.get(module)
        name = path if block is None else path.removeprefix(f"{self._paths[block]}.")
        return {"name": name, "path": path if block is None else re.sub(r"\.\d+\.", ".{}.", path, count=1)}

    def _linear(self, module: Any) -> dict[str, Any]:
        outputs, inputs = module.weight.shape if isinstance(module, nn.Linear) else module.weight.T.shape
        return self._names(module) | {"inputs": inputs, "outputs": outputs, "bias": module.bias is not None}

    def _tensor(self, module: nn.Module, leaf: str, weight: torch.Tensor) -> dict[str, Any]:
        """A bare weight of two or more dimensions. One of three is a stack, as of experts."""
        stacked = len(weight) if weight.ndim == 3 else 1
        columns = weight.shape[-1]
        names = self._names(module, leaf)
        old_names = [old for old, new in self._old_names.items() if f".{names['name']}".endswith(f".{new}")]
        sizes = {"rows": weight.numel() // stacked // columns, "columns": columns, "stacked": stacked}
        return names | sizes | {"old_names": old_names}

    def weights_in(self, modules: list[nn.Module], counted: set[torch.Tensor]) -> Weights:
        """Lists the weights of these modules, but for those that are `counted` already. It adds them to that set."""
        weights = Weights(linears=[], tensors=[], vectors=0)
        for module in modules:
            own = {leaf: each for leaf, each in module.named_parameters(recurse=False) if each not in counted}
            counted.update(own.values())
            if module in self.linears and "weight" in own:
                weights["linears"].append(self.linears[module])
                own = {leaf: each for leaf, each in own.items() if leaf not in ("weight", "bias")}
            for leaf, weight in own.items():
                if weight.ndim > 1 and weight.numel():
                    weights["tensors"].append(self._tensor(module, leaf, weight))
                else:
                    weights["vectors"] += weight.numel()
        return weights

    def tower(self) -> list[nn.Module]:
        return [module for module, path in self._paths.items() if is_in_tower(path)]

    def adaptable(self, block: nn.Module | None, like: torch.Tensor) -> dict[str, Any] | None:
        """The bare weight of a block that PEFT could adapt, of which this tensor is a view or a copy."""
        if block is None:
            return None
        if block not in self._adaptable:
            tensors = self.weights_in(list(block.modules()), set())["tensors"]
            self._adaptable[block] = {
                each["rows"] * each["columns"] * each["stacked"]: each
                for each in tensors
                if each["old_names"]
            }
        return self._adaptable[block].get(like.numel())

    def refused_targets(self) -> dict[str, str]:
        """The last names of the linear layers that cannot take an adapter, each with the reason."""
        return dict(sorted(self._refusals()))

    def _refusals(self) -> Iterator[tuple[str, str]]:
        by_name = {layer["name"].rpartition(".")[2]: module for module, layer in self.linears.items()}
        for name, module in by_name.items():
            if _peft_refuses(self.model, name):
                yield (
                    name,
                    "PEFT refuses it, since Mamba's kernel reads its weight and would skip the adapter",
                )
            elif _gives_several_results(module):
                yield name, "it returns several tensors, on which PEFT's adapter fails"


def _gives_several_results(layer: Any) -> bool:
    if type(layer) in (nn.Linear, Conv1D):
        return False
    try:
        return not isinstance(layer(layer.weight.new_empty(1, layer.in_features)), torch.Tensor)
    except Exception:  # it takes other arguments
        return False


def _old_names(model_type: str) -> dict[str, str]:
    """The bare weights that PEFT adapts in this type of model, by the names of the layers that they once were."""
    if "peft" not in installed():
        return {}
    if installed_has("lora_reaches_fused_experts"):
        families = patching.look_up("peft.utils.transformers_weight_conversion:_MODEL_TO_CONVERSION_PATTERN")
        names = patching.look_up("peft.utils.transformers_weight_conversion:_MOE_TARGET_MODULE_MAPPING")
        return dict(names.get(families.get(model_type), {}))
    return {}


def _peft_refuses(model: nn.Module, name: str) -> bool:
    if "peft" not in installed():
        return False
    check = patching.look_up("peft.tuners.tuners_utils:_check_lora_target_modules_mamba")
    try:
        check(SimpleNamespace(peft_type="LORA"), model, name)
    except ValueError:
        return True
    return False
