"""The dense MLP and its activation."""

from ckptlaunch.estimate.replay.linear import linear
from ckptlaunch.estimate.replay.ops import Ops
from ckptlaunch.estimate.replay.tape import Tensor
from ckptlaunch.models.block_parts import Mlp


def mlp(ops: Ops, x: Tensor, part: Mlp) -> Tensor:
    activation = part.activation
    if part.gate:  # down(activation(gate(x)) * up(x))
        gated = ops.mul(activate(ops, linear(ops, x, part.gate), activation), linear(ops, x, part.up))
        return linear(ops, gated, part.down)
    if part.gate_in_up:
        half = x.numel // part.up.inputs * part.down.inputs
        gate, up = ops.split(linear(ops, x, part.up), half, half)
        return linear(ops, ops.mul(up, activate(ops, gate, activation)), part.down)
    return linear(ops, activate(ops, linear(ops, x, part.up), activation), part.down)


def activate(ops: Ops, x: Tensor, activation: str) -> Tensor:
    if activation == "gelu_new":  # written out in Python: 0.5 * x * (1 + tanh(c * (x + c * x ** 3)))
        half = ops.scale(x)
        one_plus_tanh = ops.copy(ops.saving_output(ops.scale(ops.add(x, ops.scale(ops.power(x))))))
        return ops.mul(half, one_plus_tanh)
    return ops.saving_output(x) if activation == "relu" else ops.saving_input(x)
