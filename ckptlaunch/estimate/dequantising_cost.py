"""What transformers holds while it turns one weight of an MXFP4, FP8 or compressed-tensors checkpoint into floats."""

from ckptlaunch.estimate.recipe import Recipe
from ckptlaunch.estimate.weights import Weights
from ckptlaunch.spec.widths import SINGLE

# In bytes for each element of the weight, beside the result.
_FP8 = 2 * SINGLE  # the values in fp32, and those scaled
_MXFP4 = 9  # half of the codes as int32 and as int64, the values that they pick, and the scales
_OTHER_FORMATS = 21  # NVFP4's, which takes the most of those in compressed-tensors

_MXFP4_CHUNK = 2**30  # elements that are unpacked at once


def is_dequantised(recipe: Recipe) -> bool:
    stored = recipe.shape.quantization
    return stored is not None and not stored.stays_packed


def dequantising_bytes(recipe: Recipe, weights: Weights, loaded_width: int) -> int:
    """The most that one weight's temporaries take, wherever it is loaded. 0 for any other checkpoint."""
    if not is_dequantised(recipe):
        return 0
    assert recipe.shape.quantization is not None
    method = recipe.shape.quantization.method
    elements = weights.largest_in_a_block
    if method == "mxfp4":  # the result is then transposed into a copy
        return max(min(elements, _MXFP4_CHUNK) * _MXFP4, elements * loaded_width)
    if weights.fused:  # the experts are stored apart, and are dequantised one by one before they are joined
        elements = max(linear.parameters for block in recipe.shape.kinds for linear in block.linears)
    return elements * (_FP8 if method == "fp8" else _OTHER_FORMATS)
