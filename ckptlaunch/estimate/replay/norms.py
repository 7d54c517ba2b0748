"""RMSNorm, written out in Python or as one kernel, and LayerNorm, which is one kernel."""

from ckptlaunch.estimate.replay.ops import Ops
from ckptlaunch.estimate.replay.tape import Tensor
from ckptlaunch.models.block_parts import Norm
from ckptlaunch.spec.widths import HALF, SINGLE


def stream_norm(ops: Ops, x: Tensor, layer: Norm) -> Tensor:
    """A norm of the hidden states, which `kernels: liger` replaces in every release."""
    if ops.workload.liger.norms:
        weight = ops.weight(layer.size, ops.widths.weights, trained=ops.recipe.full)
        return _fused_rms(ops, x, weight, rows=x.numel // layer.size)
    return norm(ops, x, layer)


def norm(ops: Ops, x: Tensor, layer: Norm) -> Tensor:
    input_width = x.width
    rows = x.numel // layer.size
    weight = ops.weight(layer.size, ops.widths.weights, trained=ops.recipe.full and layer.kind != "bare")

    if ops.workload.compiled:  # it saves its input and each row's scale, and works the rest out again
        takes_in_the_cast = ops.autocast and ops.workload.mlp_tiles == 1  # tiles end the graph before it
        width = HALF if takes_in_the_cast else _plain_width(ops, x, layer)
        return ops.fused((x, weight), width, saved=(x, ops.new(rows, SINGLE)))

    if layer.kind in ("layer", "bare"):
        x = ops.cast(x, SINGLE) if layer.kind == "bare" else ops.autocast_up(x)
        output = ops.new(x.numel, x.width)
        means_and_deviations = ops.new(2 * rows, SINGLE)
        output.node = ops.node((x, weight), ops.fresh, saved=(x, means_and_deviations))
        return ops.cast(output, input_width) if layer.kind == "bare" else output

    if layer.kind == "rms" and ops.workload.hub_kernels:
        return _fused_rms(ops, x, weight, rows)

    x = ops.cast(x, SINGLE)
    x = ops.mul(x, ops.saving_output(ops.mean(ops.power(x), rows)))  # x * rsqrt(mean(x ** 2))
    if layer.kind == "rms":
        return ops.mul(weight, ops.cast(x, input_width))
    if layer.kind == "gemma":
        x = ops.mul(x, weight)
        return ops.cast(x, input_width)
    return ops.cast(ops.mul(weight, x), input_width)


def _plain_width(ops: Ops, x: Tensor, layer: Norm) -> int:
    return SINGLE if ops.autocast and layer.kind == "layer" else max(x.width, ops.widths.weights)


def _fused_rms(ops: Ops, x: Tensor, weight: Tensor, rows: int) -> Tensor:
    """Liger's kernel, which saves its input as it is, and one fp32 scale for each row."""
    if x.storage and x.storage.size > x.numel * x.width * ops.copies:  # a slice is made contiguous
        x = ops.copy(x)
    output = ops.new(x.numel, max(x.width, weight.width))  # no narrower than the plain layer's
    scales = ops.new(rows, SINGLE)
    output.node = ops.node((x, weight), ops.fresh, saved=(x, scales))
    return output
