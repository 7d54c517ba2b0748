"""The tiny random model and the weights that training saves, written and read without torch."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray
from safetensors.numpy import save_file

from ckptlaunch.common.writing import write_report
from ckptlaunch.selftest.results import CheckFailedError

Weights = dict[str, NDArray[np.float32]]

_VOCABULARY = 256
_WIDTH = 128
_MLP_WIDTH = 256
_LAYERS = 3
_HEADS = 4
_KV_HEADS = 2
_SPREAD = 0.02  # transformers' own
# Small multiples of this are exact in bf16 and in fp16, so every run starts from the same weights.
_GRID = 2**-10

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float32",
    "vocab_size": _VOCABULARY,
    "hidden_size": _WIDTH,
    "intermediate_size": _MLP_WIDTH,
    "num_hidden_layers": _LAYERS,
    "num_attention_heads": _HEADS,
    "num_key_value_heads": _KV_HEADS,
    "tie_word_embeddings": False,
    "use_cache": False,
}


def _shapes() -> Iterator[tuple[str, tuple[int, ...]]]:
    kv_width = _WIDTH // _HEADS * _KV_HEADS
    in_a_block = {
        "input_layernorm": (_WIDTH,),
        "self_attn.q_proj": (_WIDTH, _WIDTH),
        "self_attn.k_proj": (kv_width, _WIDTH),
        "self_attn.v_proj": (kv_width, _WIDTH),
        "self_attn.o_proj": (_WIDTH, _WIDTH),
        "post_attention_layernorm": (_WIDTH,),
        "mlp.gate_proj": (_MLP_WIDTH, _WIDTH),
        "mlp.up_proj": (_MLP_WIDTH, _WIDTH),
        "mlp.down_proj": (_WIDTH, _MLP_WIDTH),
    }
    yield "model.embed_tokens", (_VOCABULARY, _WIDTH)
    for layer in range(_LAYERS):
        yield from ((f"model.layers.{layer}.{name}", shape) for name, shape in in_a_block.items())
    yield "model.norm", (_WIDTH,)
    yield "lm_head", (_VOCABULARY, _WIDTH)


def _first_weights() -> Weights:
    generator = np.random.default_rng(0)
    weights = {}
    for name, shape in _shapes():
        drawn = np.round(generator.normal(0, _SPREAD, shape) / _GRID) * _GRID
        weights[f"{name}.weight"] = (np.ones(shape) if name.endswith("norm") else drawn).astype(np.float32)
    return weights


def write_model(folder: Path) -> None:
    folder.mkdir()
    write_report(folder / "config.json", CONFIG)
    save_file(_first_weights(), folder / "model.safetensors", metadata={"format": "pt"})


def saved_update(folder: Path, has_adapters: bool) -> Weights:
    """How far each weight that a Trainer saved here has moved. Raises CheckFailedError."""
    if has_adapters:  # B starts at zero, and its gradient depends on A
        saved = _read(folder / "adapter_model.safetensors")
        return {name: weight for name, weight in saved.items() if "lora_B" in name}
    saved, first = _read(folder / "model.safetensors"), _first_weights()
    refuse_other_shapes(saved, first)
    return {name: saved[name] - first[name] for name in first}


def refuse_other_shapes(saved: Weights, expected: Weights) -> None:
    for name, weight in expected.items():
        if name not in saved:
            raise CheckFailedError(f"The saved model lacks {name}.")
        if saved[name].shape != weight.shape:
            raise CheckFailedError(f"The saved {name} has the shape {saved[name].shape}, not {weight.shape}.")


def _read(path: Path) -> Weights:
    try:
        tensors = safetensors.deserialize(path.read_bytes())
    except (OSError, safetensors.SafetensorError):
        raise CheckFailedError(f"The saved {path.name} is missing or damaged.") from None
    return {name: _as_fp32(tensor).reshape(tensor["shape"]) for name, tensor in tensors}


def _as_fp32(tensor: dict[str, Any]) -> NDArray[np.float32]:
    if tensor["dtype"] == "BF16":  # numpy has no such type; it is the upper half of an fp32
        return (np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16).view(np.float32)
    stored_as = np.float16 if tensor["dtype"] == "F16" else np.float32
    return np.frombuffer(tensor["data"], stored_as).astype(np.float32)
