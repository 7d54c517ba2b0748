"""The formats that transformers can turn into plain weights as it loads them."""

from typing import Any

# By `quant_method`: what to change in the checkpoint's `quantization_config`.
DEQUANTISED_ON_LOAD: dict[str, dict[str, Any]] = {
    "mxfp4": {"dequantize": True},
    "fp8": {"dequantize": True},
    "compressed-tensors": {
        "dequantize": True,
        "run_compressed": False,
    },  # older releases know only the second
}
