"""RMSNorm, which transformers writes out in Python, and LayerNorm, which is one kernel."""

from ckptlaunch.estimate.replay.ops import Ops
from ckptlaunch.estimate.replay.tape import Tensor
from ckptlaunch.models.block_parts import Norm
from ckptlaunch.spec.widths import SINGLE


def norm(ops: Ops, x: Tensor, layer: Norm) -> Tensor:
    input_width = x.width
    rows = x.numel // layer.size
    weight = ops.weight(layer.size, ops.widths.weights, trained=ops.recipe.full and layer.kind != "bare")

    if layer.kind in ("layer", "bare"):
        x = ops.cast(x, SINGLE) if layer.kind == "bare" else ops.autocast_up(x)
        output = ops.new(x.numel, x.width)
        means_and_deviations = ops.new(2 * rows, SINGLE)
        output.node = ops.node((x, weight), ops.fresh, saved=(x, means_and_deviations))
        return ops.cast(output, input_width) if layer.kind == "bare" else output

    x = ops.cast(x, SINGLE)
    x = ops.mul(x, ops.saving_output(ops.mean(ops.power(x), rows)))  # x * rsqrt(mean(x ** 2))
    if layer.kind == "rms":
        return ops.mul(weight, ops.cast(x, input_width))
    if layer.kind == "gemma":
        x = ops.mul(x, weight)
        return ops.cast(x, input_width)
    return ops.cast(ops.mul(weight, x), input_width)
