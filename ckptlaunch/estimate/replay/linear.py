"""Linear layers: plain, quantised by bitsandbytes, and adapted by PEFT."""

from ckptlaunch.estimate.replay.ops import Ops
from ckptlaunch.estimate.replay.tape import Node, Tensor, hold
from ckptlaunch.job.choices import FOUR_BIT_QUANTS
from ckptlaunch.models.block_parts import Linear
from ckptlaunch.models.quantization import Quantization
from ckptlaunch.spec.widths import HALF

_INT32 = 4


def dense(ops: Ops, x: Tensor, weight: Tensor, inputs: int) -> Tensor:
    """`F.linear`, with a weight that takes `inputs` features."""
    outputs = x.numel // inputs * (weight.numel // inputs)
    weight = ops.autocast_down(weight)
    saves_both = ops.workload.linears_save_inputs
    return ops.matmul(ops.autocast_down(x), weight, outputs, inner=inputs, saves_both=saves_both)


def linear(ops: Ops, x: Tensor, layer: Linear, weight: Tensor | None = None) -> Tensor:
    """A layer as bitsandbytes and PEFT leave it. The head passes its own weight, and is never quantised."""
    trained = ops.recipe.trains(layer)
    rank = ops.recipe.rank_on(layer)
    quant = ops.recipe.quant
    with hold(x):  # `nn.Module.__call__` holds its argument, whatever `forward` does with the name
        if quant and weight is None and not trained:
            return _quantised_with_adapter(ops, x, layer, quant, rank)
        weight = weight or ops.weight(layer.inputs * layer.outputs, ops.widths.weights, trained=trained)
        result = dense(ops, x, weight, layer.inputs)
        if not rank:
            return result
        result_width = result.width
        x = ops.cast(x, ops.widths.adapters)
        if _is_dora(ops):
            result = _with_dora(ops, x, result, layer, rank, quantised=False)
        else:
            result = ops.add(result, _adapter(ops, x, layer, rank))
        return ops.cast(result, result_width)


def _quantised_with_adapter(ops: Ops, x: Tensor, layer: Linear, quant: Quantization, rank: int) -> Tensor:
    result = _quantised(ops, x, layer, quant)
    if not rank:
        return result
    if quant.method in FOUR_BIT_QUANTS:
        result = ops.copy(result)  # PEFT clones it
    if ops.autocast and _is_dora(ops):
        return _with_dora(ops, x, result, layer, rank, quantised=True)
    if ops.autocast:
        return ops.add(result, _adapter(ops, x, layer, rank))
    x = ops.cast(x, ops.widths.adapters)
    if _is_dora(ops):
        return ops.cast(_with_dora(ops, x, result, layer, rank, quantised=True), result.width)
    return ops.add(result, ops.cast(_adapter(ops, x, layer, rank), result.width))


def _adapter(ops: Ops, x: Tensor, layer: Linear, rank: int) -> Tensor:
    """`lora_B(lora_A(dropout(x))) * scaling`."""
    assert ops.recipe.adapters is not None
    x = ops.dropout(x, active=ops.recipe.adapters.dropout)
    x = _factor(ops, x, layer.inputs, rank)
    return ops.scale(_factor(ops, x, rank, layer.outputs))


def _factor(ops: Ops, x: Tensor, inputs: int, outputs: int) -> Tensor:
    """`lora_A` or `lora_B`."""
    return dense(ops, x, ops.weight(inputs * outputs, ops.widths.adapters, trained=True), inputs)


def _is_dora(ops: Ops) -> bool:
    return ops.recipe.adapters is not None and ops.recipe.adapters.dora


def _with_dora(ops: Ops, x: Tensor, result: Tensor, layer: Linear, rank: int, *, quantised: bool) -> Tensor:
    """Adds DoRA's term to a layer's result. With dropout, that takes a second product with the frozen weight."""
    assert ops.recipe.adapters is not None
    drops = ops.recipe.adapters.dropout and ops.training
    x = ops.dropout(x, active=drops)
    weight, still_named = _whole_dora_weights(ops, layer, rank, x.width, quantised=quantised)
    with hold(still_named):
        magnitudes = ops.weight(layer.outputs, ops.widths.adapters, trained=True)
        scales = ops.fused((magnitudes,), max(magnitudes.width, x.width))
        adapted = _factor(ops, _factor(ops, x, layer.inputs, rank), rank, layer.outputs)
        if drops:
            frozen = dense(ops, x, weight, layer.inputs)
        else:
            frozen = ops.copy(result) if layer.bias else result  # less the bias
        term = ops.add(ops.mul(scales, frozen), ops.scale(ops.mul(scales, adapted)))
    del weight, still_named, adapted, frozen
    return ops.add(result, term)


def _whole_dora_weights(
    ops: Ops, layer: Linear, rank: int, width: int, *, quantised: bool
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """To take each row's norm, PEFT builds the adapted weight in every pass, in the width of the layer's input.

    Gives the frozen weight in that width, and the other matrices that live until the layer returns.
    """
    size = layer.inputs * layer.outputs
    identity = ops.autocast_down(ops.new(layer.inputs**2, ops.widths.adapters))
    update = ops.cast(ops.new(size, identity.width), width)
    ops.flops[identity.width] += 2 * rank * (identity.numel + size)
    if not ops.saves:  # else the product's node has it
        identity.storage = None
    if quantised:
        weight = ops.cast(ops.new(size, ops.widths.quant_compute), width)
    else:
        weight = ops.cast(ops.weight(size, ops.widths.weights, trained=False), width)
    ops.add(weight, ops.scale(update))
    return weight, (identity, update)


def _quantised(ops: Ops, x: Tensor, layer: Linear, quant: Quantization) -> Tensor:
    """A product with a packed weight. It saves no activation, and its backward dequantises the weight again."""
    is_int8 = quant.method == "int8"
    returned_width = x.width
    if not is_int8:
        x = ops.cast(x, ops.widths.quant_compute)
    width = x.width
    outputs = x.numel // layer.inputs * layer.outputs
    flops = 2 * outputs * layer.inputs
    dequantised_bytes = layer.inputs * layer.outputs * width

    def backward(grad: Tensor, node: Node) -> list[Tensor]:
        ops.flops[width] += flops
        with hold(ops.allocate(dequantised_bytes)):
            return ops.fresh(grad, node)

    node = ops.node((x,), backward)
    if is_int8:
        ops.flops[HALF] += flops
        if node:  # bitsandbytes keeps its input on the node, out of checkpointing's sight
            ops.until_backward_ends.append(x.storage)
        int8_input = x.numel
        int32_product = ops.scratch(outputs * _INT32)
        with hold(ops.allocate(int8_input + int32_product)):
            return ops.new(outputs, width, node)
    ops.flops[width] += flops
    with hold(ops.allocate(ops.scratch(dequantised_bytes))):
        output = ops.new(outputs, width, node)
    return ops.cast(output, returned_width)
