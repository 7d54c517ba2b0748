"""The dense MLP and its activation."""

from ckptlaunch.estimate.replay.linear import linear
from ckptlaunch.estimate.replay.ops import Ops
from ckptlaunch.estimate.replay.pieces import in_pieces
from ckptlaunch.estimate.replay.tape import Node, Tensor
from ckptlaunch.models.block_parts import Mlp
from ckptlaunch.spec.widths import HALF


def block_mlp(ops: Ops, x: Tensor, part: Mlp) -> Tensor:
    """A block's own MLP, which unlike an expert may run in tiles."""
    tiles = ops.workload.mlp_tiles
    if tiles == 1:
        return mlp(ops, x, part)

    def run(tile_ops: Ops, tile: Tensor) -> Tensor:
        return tile_ops.dropout(mlp(tile_ops, tile, part), active=part.dropout)

    return in_pieces(ops, x, run, pieces=tiles, copied=ops.workload.batch > 1)


def mlp(ops: Ops, x: Tensor, part: Mlp) -> Tensor:
    activation = part.activation
    if ops.workload.compiled:
        return linear(ops, _compiled_activation(ops, x, part), part.down)
    if part.gate and ops.workload.liger.gates:
        return linear(ops, _fused_gate(ops, linear(ops, x, part.gate), linear(ops, x, part.up)), part.down)
    if part.gate:  # down(activation(gate(x)) * up(x))
        gated = ops.mul(activate(ops, linear(ops, x, part.gate), activation), linear(ops, x, part.up))
        return linear(ops, gated, part.down)
    if part.gate_in_up:
        half = x.numel // part.up.inputs * part.down.inputs
        gate, up = ops.split(linear(ops, x, part.up), half, half)
        if ops.workload.liger.gates:  # it makes each half contiguous
            return linear(ops, _fused_gate(ops, ops.copy(gate), ops.copy(up)), part.down)
        return linear(ops, ops.mul(up, activate(ops, gate, activation)), part.down)
    return linear(ops, activate(ops, linear(ops, x, part.up), activation), part.down)


def _fused_gate(ops: Ops, gate: Tensor, up: Tensor) -> Tensor:
    """One kernel that saves its two inputs, and in backward writes their gradients over them."""

    def backward(grad: Tensor, node: Node) -> list[Tensor]:
        assert node.saved is not None
        ops.written += len(node.inputs) * grad.numel * grad.width
        return [Tensor(storage, grad.numel, grad.width) for storage in node.saved[: len(node.inputs)]]

    return ops.new(gate.numel, gate.width, ops.node((gate, up), backward, saved=(gate, up)))


def _compiled_activation(ops: Ops, x: Tensor, part: Mlp) -> Tensor:
    """The layers that widen, and then one kernel for all that comes before the layer that narrows."""
    rows = x.numel // part.up.inputs
    widened = [linear(ops, x, layer) for layer in (part.gate, part.up) if layer]
    # That kernel's backward also reads the gradient from the last adapter, and writes one for each earlier adapter.
    adapted = [layer for layer in part.linears if ops.recipe.rank_on(layer)]
    features = sum(layer.inputs if layer is part.down else layer.outputs for layer in adapted)
    for_adapters = rows * features * (HALF if ops.autocast else ops.widths.adapters)
    if part.gate and not adapted:
        return _fused_gate(ops, *widened)

    output = ops.new(rows * part.down.inputs, widened[0].width)
    saved = [output] if part.activation == "relu" else widened
    output.node = ops.node(widened, ops.with_temporaries(for_adapters), saved=saved)
    return output


def activate(ops: Ops, x: Tensor, activation: str) -> Tensor:
    if activation == "gelu_new":  # written out in Python: 0.5 * x * (1 + tanh(c * (x + c * x ** 3)))
        half = ops.scale(x)
        one_plus_tanh = ops.copy(ops.saving_output(ops.scale(ops.add(x, ops.scale(ops.power(x))))))
        return ops.mul(half, one_plus_tanh)
    return ops.saving_output(x) if activation == "relu" else ops.saving_input(x)
