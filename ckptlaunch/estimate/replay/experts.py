"""A mixture of experts. Routing depends on the data, so an even load is assumed."""

from ckptlaunch.estimate.replay.layers import activation, dense, linear, mlp
from ckptlaunch.estimate.replay.ops import Ops
from ckptlaunch.estimate.replay.tape import Tensor
from ckptlaunch.models.shape import Block, Experts, Linear

_WEIGHTED_SUM_CHUNK_BYTES = 2**28  # transformers weights the experts' outputs this much at a time


def mixture(ops: Ops, x: Tensor, block: Block, experts: Experts) -> Tensor:
    fused = ops.recipe.fused_experts or experts.bias
    shares = _route(ops, x, experts, fused)
    output = _grouped(ops, x, shares, experts) if fused else _one_by_one(ops, x, shares, experts)
    return ops.add(output, mlp(ops, x, block.mlp)) if block.mlp else output


def _route(ops: Ops, x: Tensor, experts: Experts, fused: bool) -> Tensor:
    """The share of each chosen expert in each token."""
    if not fused:
        logits = linear(ops, x, experts.router)
    else:
        weight = _weight(ops, experts, experts.router, 1)
        if experts.style == "deepseek":
            x, weight = ops.cast(x, 4), ops.cast(weight, 4)
        logits = dense(ops, x, weight, experts.hidden)
    scores = logits if experts.style == "gpt_oss" else ops.softmax(logits, fp32=True)
    chosen = ops.new(ops.workload.tokens * experts.active, 8)
    shares = ops.new(chosen.numel, scores.width, ops.node((scores,), ops.fresh, (chosen,)))
    return ops.cast(shares, logits.width) if experts.style == "qwen" or not fused else shares


def _weight(ops: Ops, experts: Experts, part: Linear, copies: int) -> Tensor:
    """PEFT adapts a fused tensor by building the whole adapted weight, which the product then saves."""
    size, width = part.inputs * part.outputs * copies, ops.widths.weights
    rank = ops.recipe.rank_on_experts(experts, part)
    if not rank:
        return ops.weight(size, width, ops.recipe.full)
    a, b = (
        ops.cast(ops.weight(n * rank * copies, ops.widths.adapters, True), width)
        for n in (part.inputs, part.outputs)
    )
    return ops.matmul(a, b, size, rank)


def _grouped(ops: Ops, x: Tensor, shares: Tensor, experts: Experts) -> Tensor:
    """transformers 5: tokens are sorted by expert and multiplied in groups, outside autocast."""
    gate_up, down = experts.fused
    adapted: list[Tensor] = []  # PEFT holds each until the experts return
    rows, order = shares.numel, ops.new(3 * shares.numel, 8)

    def product(x: Tensor, part: Linear) -> Tensor:
        adapted.append(weight := _weight(ops, experts, part, experts.total))
        output = ops.matmul(ops.cast(x, weight.width), weight, rows * part.outputs, part.inputs)
        if part.bias:
            ops.new(output.numel, weight.width)  # the bias of each row's expert
        return output

    # The backward of a gather adds into zeros, out of place.
    selected = ops.new(
        rows * experts.hidden, x.width, ops.node((x,), ops.with_temporaries(x.numel * x.width), (order,))
    )
    hidden = _gate(ops, product(selected, gate_up), experts)
    hidden = product(hidden, down)
    hidden = ops.saving_input(hidden)  # back in token order
    wide = max(hidden.width, shares.width)
    chunks = -(-hidden.numel * wide // _WEIGHTED_SUM_CHUNK_BYTES)
    weighted = hidden.numel * wide // chunks
    # Backward holds both products of a chunk, and the chunks' gradients until they are joined.
    gradient = hidden.numel * hidden.width
    temporaries = max(2 * weighted - gradient, gradient * (chunks > 1))
    node = ops.node((hidden, shares), ops.with_temporaries(temporaries), (hidden, shares))
    _weighted = ops.new(weighted, 1)
    return ops.cast(ops.new(x.numel, wide, node), x.width)


def _gate(ops: Ops, gate_up: Tensor, experts: Experts) -> Tensor:
    half = gate_up.numel // 2
    if experts.style != "gpt_oss":
        gate, up = ops.split(gate_up, half, half)
        return ops.mul(activation(ops, gate), up)
    gate, up = (ops.saving_input(ops.slice(gate_up, half)) for _ in range(2))  # clamped
    glu = ops.mul(gate, ops.saving_output(ops.scale(gate)))
    return ops.mul(ops.copy(up), glu)


def _one_by_one(ops: Ops, x: Tensor, shares: Tensor, experts: Experts) -> Tensor:
    """transformers 4: a loop over experts that are ordinary MLPs, adding into one output."""
    rows = max(shares.numel // experts.total, 1)
    output = ops.new(x.numel, x.width)
    for _ in range(experts.total):
        selected = ops.scale(x, rows * experts.hidden)
        weighted = ops.mul(mlp(ops, selected, experts.separate), ops.scale(shares, rows))
        weighted = ops.cast(weighted, x.width)
        output.node = ops.node((output, weighted), ops.fresh, (weighted,))
    return output
