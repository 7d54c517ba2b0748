"""Linear layers (plain, quantised, adapted), norms, activations and the dense MLP."""

from ckptlaunch.estimate.replay.ops import Ops
from ckptlaunch.estimate.replay.tape import Node, Storage, Tensor
from ckptlaunch.models.shape import Linear


def dense(ops: Ops, x: Tensor, weight: Tensor, inputs: int) -> Tensor:
    outputs = weight.numel // inputs
    weight = ops.lower(weight)
    return ops.matmul(
        ops.lower(x), weight, x.numel // inputs * outputs, inputs, ops.workload.linears_save_inputs
    )


def linear(ops: Ops, x: Tensor, layer: Linear, weight: Tensor | None = None) -> Tensor:
    """A layer as bitsandbytes and PEFT leave it. The head passes its own weight and is never quantised."""
    recipe, _held_by_the_caller = ops.recipe, x
    trained, rank = recipe.trains(layer), recipe.rank_on(layer)
    quantised = recipe.quant is not None and weight is None and not trained
    if quantised:
        result = _quantised(ops, x, layer)
    else:
        weight = weight or ops.weight(layer.inputs * layer.outputs, ops.widths.weights, trained)
        result = dense(ops, x, weight, layer.inputs)
    if not rank:
        return result
    if quantised:
        if recipe.quant is not None and recipe.quant.method in ("nf4", "fp4"):
            result = ops.copy(result)
        if ops.autocast:
            return ops.add(result, _adapter(ops, x, layer, rank))
        x = ops.cast(x, ops.widths.adapters)
        return ops.add(result, ops.cast(_adapter(ops, x, layer, rank), result.width))
    width = result.width
    x = ops.cast(x, ops.widths.adapters)
    result = ops.add(result, _adapter(ops, x, layer, rank))
    return ops.cast(result, width)


def _adapter(ops: Ops, x: Tensor, layer: Linear, rank: int) -> Tensor:
    assert ops.recipe.adapters is not None
    width = ops.widths.adapters
    x = ops.dropout(x, ops.recipe.adapters.dropout)
    x = dense(ops, x, ops.weight(layer.inputs * rank, width, True), layer.inputs)
    return ops.scale(dense(ops, x, ops.weight(rank * layer.outputs, width, True), rank))


def _quantised(ops: Ops, x: Tensor, layer: Linear) -> Tensor:
    """Saves no activation. Forward and backward each dequantise the weight for one product."""
    assert ops.recipe.quant is not None
    int8, size, returned_width = ops.recipe.quant.method == "int8", layer.inputs * layer.outputs, x.width
    if not int8:
        x = ops.cast(x, ops.widths.quant_compute)
    width, outputs = x.width, x.numel // layer.inputs * layer.outputs
    flops = 2 * outputs * layer.inputs

    def backward(grad: Tensor, node: Node) -> list[Tensor]:
        ops.flops[width] += flops
        _dequantised = Storage(ops, size * width)
        return ops.fresh(grad, node)

    node = ops.node((x,), backward)
    ops.flops[2 if int8 else width] += flops
    if int8:
        if node:
            ops.held.append(
                x.storage
            )  # bitsandbytes keeps its input on the node, out of checkpointing's sight
        _int8_input_and_int32_product = Storage(ops, x.numel + ops.scratch(4 * outputs))
        return ops.new(outputs, width, node)
    dequantised = Storage(ops, ops.scratch(size * width))
    output = ops.new(outputs, width, node)
    del dequantised
    return ops.cast(output, returned_width)


def norm(ops: Ops, x: Tensor, size: int) -> Tensor:
    """The family's norm over rows of `size` elements."""
    assert ops.recipe.shape.decoder is not None
    style, width, rows = ops.recipe.shape.decoder.norm, x.width, x.numel // size
    weight = ops.weight(size, ops.widths.weights, ops.recipe.full and style != "bare")
    if style in ("layer", "bare"):
        x = ops.cast(x, 4) if style == "bare" else ops.raised(x)
        output, statistics = ops.new(x.numel, x.width), ops.new(2 * rows, 4)
        output.node = ops.node((x, weight), ops.fresh, (x, statistics))
        return ops.cast(output, width) if style == "bare" else output
    x = ops.cast(x, 4)
    x = ops.mul(x, ops.saving_output(ops.scale(ops.power(x), rows)))
    if style == "rms":
        return ops.mul(weight, ops.cast(x, width))
    if style == "gemma":
        x = ops.mul(x, weight)
        return ops.cast(x, width)
    return ops.cast(ops.mul(weight, x), width)


def activation(ops: Ops, x: Tensor) -> Tensor:
    assert ops.recipe.shape.decoder is not None
    name = ops.recipe.shape.decoder.activation
    if name == "gelu_new":  # written out in Python: 0.5 * x * (1 + tanh(c * (x + c * x ** 3)))
        half = ops.scale(x)
        return ops.mul(half, ops.copy(ops.saving_output(ops.scale(ops.add(x, ops.scale(ops.power(x)))))))
    return ops.saving_output(x) if name == "relu" else ops.saving_input(x)


def mlp(ops: Ops, x: Tensor, layers: tuple[Linear, ...]) -> Tensor:
    first, last = layers[0], layers[-1]
    if len(layers) == 3:
        return linear(ops, ops.mul(activation(ops, linear(ops, x, first)), linear(ops, x, layers[1])), last)
    if first.outputs == last.inputs:
        return linear(ops, activation(ops, linear(ops, x, first)), last)
    half = x.numel // first.inputs * last.inputs
    gate, up = ops.split(linear(ops, x, first), half, half)
    return linear(ops, ops.mul(up, activation(ops, gate)), last)
