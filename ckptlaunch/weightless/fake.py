"""Models whose tensors have shapes and no data."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from ckptlaunch.common import patching
from ckptlaunch.weightless.cuda_paths import FLASH_STAND_IN


class WeightlessMode(FakeTensorMode):
    """Answers `.item()` with a harmless constant, and makes the foreach optimizers accept fake tensors."""

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)
        foreach_types = patching.look_up("torch.optim.optimizer:_foreach_supported_types")
        if FakeTensor not in foreach_types:
            foreach_types.append(FakeTensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and getattr(args[0], "constant", None) is None:
            dtype = args[0].dtype
            return False if dtype == torch.bool else 1.0 if dtype.is_floating_point else 1
        return super().__torch_dispatch__(func, types, args, kwargs or {})


def model_class(config: Any, scores: bool = False) -> Any:
    """The class that the checkpoint names, else the first kind of language model that the config has."""
    if scores:
        return transformers.AutoModelForSequenceClassification
    named = getattr(transformers, (config.architectures or [""])[0], None)
    if named is not None and not named.__name__.endswith("Model"):  # a bare backbone has no loss
        return named
    kinds = ("SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MASKED_LM", "CAUSAL_LM")
    autos = (
        "AutoModelForSeq2SeqLM",
        "AutoModelForImageTextToText",
        "AutoModelForMaskedLM",
        "AutoModelForCausalLM",
    )
    for kind, auto in zip(kinds, autos, strict=True):
        if type(config) in getattr(transformers, f"MODEL_FOR_{kind}_MAPPING"):
            return getattr(transformers, auto)
    return transformers.AutoModelForCausalLM


def config_from(values: Mapping[str, Any]) -> Any:
    return transformers.CONFIG_MAPPING[values["model_type"]].from_dict(
        {k: v for k, v in values.items() if k != "quantization_config"}
    )


def meta_model(
    config: Any, dtype: torch.dtype, attention: str, scores: bool = False, trust_remote_code: bool = False
) -> Any:
    kind = model_class(config, scores)
    build = getattr(kind, "from_config", None) or kind._from_config
    options = {"trust_remote_code": trust_remote_code} if kind.__name__.startswith("Auto") else {}
    # SDPA is the default, and left unnamed it falls back to eager for a model that lacks it.
    implementation = {"sdpa": None, "flash": FLASH_STAND_IN}.get(attention, attention)
    with torch.device("meta"):
        return build(config, dtype=dtype, attn_implementation=implementation, **options)


def make_fake(model: nn.Module, mode: FakeTensorMode) -> nn.Module:
    """Swaps each parameter and buffer for a fake CPU one, in place. Tied ones stay tied."""
    swapped: dict[int, tuple[Any, Any]] = {}  # holds each original too, so that its id is not reused
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                if tensor is not None and id(tensor) not in swapped:
                    with mode:
                        fake = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
                        is_parameter = isinstance(tensor, nn.Parameter)
                        swapped[id(tensor)] = (
                            tensor,
                            nn.Parameter(fake, tensor.requires_grad) if is_parameter else fake,
                        )
                if tensor is not None:
                    tensors[name] = swapped[id(tensor)][1]
    return model
