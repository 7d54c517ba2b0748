"""A size such as `7b` stands for a typical dense decoder of that many parameters."""

import math
import re
from dataclasses import replace

from ckptlaunch.common.errors import InputError
from ckptlaunch.models.catalogue import CATALOGUE
from ckptlaunch.models.families import known_shape
from ckptlaunch.models.quantization import stated_dtype
from ckptlaunch.models.shape import ModelShape

_TYPICAL = {
    135e6: "HuggingFaceTB/SmolLM2-135M",
    360e6: "HuggingFaceTB/SmolLM2-360M",
    0.5e9: "Qwen/Qwen2.5-0.5B",
    1e9: "meta-llama/Llama-3.2-1B",
    1.5e9: "Qwen/Qwen2.5-1.5B",
    3e9: "meta-llama/Llama-3.2-3B",
    4e9: "Qwen/Qwen3-4B",
    7e9: "mistralai/Mistral-7B-v0.3",
    8e9: "meta-llama/Llama-3.1-8B",
    13e9: "meta-llama/Llama-2-13b-hf",
    14e9: "Qwen/Qwen2.5-14B",
    32e9: "Qwen/Qwen2.5-32B",
    34e9: "01-ai/Yi-34B",
    70e9: "meta-llama/Llama-3.1-70B",
    72e9: "Qwen/Qwen2.5-72B",
    405e9: "meta-llama/Llama-3.1-405B",
}


_MULTIPLES = {"m": 1e6, "b": 1e9, "t": 1e12}


def parameters_named(name: str) -> float | None:
    """The number that a size stands for, or None if the name is not a size."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([mbt])", name.lower())
    if match is None:
        return None
    number = min(float(match[1]), 1e9)  # enough digits would make it infinite
    return float(round(number * _MULTIPLES[match[2]]))


def typical_shape(name: str, parameters: float) -> ModelShape:
    """The model that people mean by a usual size; for another size, the nearest made deeper or shallower."""
    if not 30e6 <= parameters <= 5e12:
        raise InputError(
            f"model: a size should be from 30M to 5T, not {name}. For others, give a config.json."
        )
    size = min(_TYPICAL, key=lambda typical: abs(math.log(typical / parameters)))
    shape = known_shape(name, CATALOGUE[_TYPICAL[size]])
    assert shape is not None
    shape = replace(shape, stored_dtype=stated_dtype(CATALOGUE[_TYPICAL[size]]))
    origin = f"a size, which stands for the architecture of {_TYPICAL[size]}"
    if size == parameters:
        return replace(shape, origin=origin)
    more_layers = round((parameters - shape.parameters) / shape.blocks[0].parameters)
    layers = max(1, shape.layers + more_layers)
    return replace(shape, blocks=shape.blocks[:1] * layers, origin=f"{origin} with {layers} layers")
