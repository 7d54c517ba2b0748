"""Tiny checkpoints in the formats that must be dequantised, each beside the plain weights that it stands for."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.tiny_families import save_tiny_model

_BLOCK = 32
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _fp8(name, weight):
    rows, columns = (size // _BLOCK for size in weight.shape)
    scales = 2.0 ** torch.randint(-10, -7, (rows, columns))
    spread = scales.repeat_interleave(_BLOCK, 0).repeat_interleave(_BLOCK, 1)
    packed = (weight / spread).to(torch.float8_e4m3fn)
    return {name: packed, f"{name}_scale_inv": scales}, packed.float() * spread


def _int8_by_rows(name, weight):
    scales = 2.0 ** torch.randint(-10, -7, (len(weight), 1))
    packed = (weight / scales).round().clamp(-128, 127).to(torch.int8)
    return {name: packed, f"{name}_scale": scales}, packed.float() * scales


def _mxfp4(name, weight):
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // _BLOCK, _BLOCK), dtype=torch.uint8)
    exponents = torch.randint(-8, -5, codes.shape[:-1])
    plain = (_FP4[codes.long()] * 2.0 ** exponents[..., None]).flatten(2).transpose(1, 2).contiguous()
    blocks = codes[..., ::2] | codes[..., 1::2] << 4
    return {f"{name}_blocks": blocks, f"{name}_scales": (exponents + 127).to(torch.uint8)}, plain


_BY_ROWS = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel", "dynamic": False}
# By format: how a weight is packed, the ends of the packed weights' names, and the rest of the config.
_FORMATS = {
    "fp8": (_fp8, ("_proj.weight",), {"activation_scheme": "dynamic", "weight_block_size": [_BLOCK, _BLOCK]}),
    "mxfp4": (_mxfp4, ("experts.gate_up_proj", "experts.down_proj"), {"modules_to_not_convert": ["lm_head"]}),
    "compressed-tensors": (
        _int8_by_rows,
        ("_proj.weight",),
        {
            "format": "int-quantized",
            "quantization_status": "compressed",
            "ignore": ["lm_head"],
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": _BY_ROWS}},
        },
    ),
}


def save_quantised(tiny, method):
    """Returns the folders of the quantised checkpoint and of its plain twin."""
    quantised, plain = tiny / method, tiny / f"{method}-plain"
    if quantised.exists():
        return quantised, plain
    shutil.copytree(tiny / "model", plain)
    if method == "mxfp4":
        save_tiny_model(plain, "gpt_oss")
    shutil.copytree(plain, quantised)
    pack, endings, settings = _FORMATS[method]
    torch.manual_seed(0)
    weights, stored = load_file(plain / "model.safetensors"), {}
    for name, weight in weights.items():
        parts, weights[name] = pack(name, weight) if name.endswith(endings) else ({name: weight}, weight)
        stored |= parts
    save_file(weights, plain / "model.safetensors", {"format": "pt"})
    save_file(stored, quantised / "model.safetensors", {"format": "pt"})
    config = json.loads((quantised / "config.json").read_text())
    config["quantization_config"] = {"quant_method": method, **settings}
    (quantised / "config.json").write_text(json.dumps(config))
    return quantised, plain
