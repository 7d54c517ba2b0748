"""A mixture of experts. Routing depends on the data, so an even load is assumed."""

from ckptlaunch.estimate.replay.linear import dense, linear
from ckptlaunch.estimate.replay.mlp import activate, mlp
from ckptlaunch.estimate.replay.ops import INT64, Ops
from ckptlaunch.estimate.replay.tape import Tensor, hold
from ckptlaunch.estimate.replay.transformers4 import looped_experts
from ckptlaunch.models.block_parts import Experts, Linear
from ckptlaunch.spec.widths import SINGLE

_WEIGHTED_SUM_CHUNK_BYTES = 2**28  # transformers weights the experts' outputs this much at a time


def mixture(ops: Ops, x: Tensor, experts: Experts) -> Tensor:
    shares = _route(ops, x, experts)
    run = _grouped_experts if ops.recipe.fuses(experts) else looped_experts
    output = run(ops, x, shares, experts)
    return ops.add(output, mlp(ops, x, experts.shared)) if experts.shared else output


def _route(ops: Ops, x: Tensor, experts: Experts) -> Tensor:
    """Gives the share of each chosen expert in each token."""
    fused = ops.recipe.fuses(experts)
    if fused:
        weight = _fused_weight(ops, experts, experts.router, stacked=1)
        if experts.style == "deepseek":
            x = ops.cast(x, SINGLE)
            weight = ops.cast(weight, SINGLE)
        logits = dense(ops, x, weight, experts.hidden)
    else:
        logits = linear(ops, x, experts.router)
    scores = logits if experts.style == "gpt_oss" else ops.softmax(logits, fp32=True)
    chosen = ops.new(ops.workload.tokens * experts.active, INT64)
    shares = ops.new(chosen.numel, scores.width, ops.node((scores,), ops.fresh, saved=(chosen,)))
    return ops.cast(shares, logits.width) if experts.style == "qwen" or not fused else shares


def _fused_weight(ops: Ops, experts: Experts, part: Linear, *, stacked: int) -> Tensor:
    return adapted_weight(ops, part, stacked=stacked, rank=ops.recipe.rank_on_fused(experts, part))


def adapted_weight(ops: Ops, part: Linear, *, stacked: int, rank: int) -> Tensor:
    """A bare parameter. PEFT adapts one by building the whole adapted weight, which the product then saves."""
    size = part.inputs * part.outputs * stacked
    width = ops.widths.weights
    if not rank:
        return ops.weight(size, width, trained=ops.recipe.full)
    lora_a = ops.cast(ops.weight(part.inputs * rank * stacked, ops.widths.adapters, trained=True), width)
    lora_b = ops.cast(ops.weight(part.outputs * rank * stacked, ops.widths.adapters, trained=True), width)
    return ops.matmul(lora_a, lora_b, size, inner=rank)


def _grouped_experts(ops: Ops, x: Tensor, shares: Tensor, experts: Experts) -> Tensor:
    """Sorts the tokens by expert and multiplies them in groups, outside autocast."""
    rows = shares.numel  # one for each token and chosen expert
    order = ops.new(3 * rows, INT64)  # the sort, its inverse and each row's token
    adapted: list[Tensor] = []  # PEFT holds each weight that it builds until the experts return

    def product(x: Tensor, part: Linear) -> Tensor:
        weight = _fused_weight(ops, experts, part, stacked=experts.total)
        adapted.append(weight)
        output = grouped_product(ops, x, weight, rows * part.outputs, part.inputs)
        if part.bias:
            ops.allocate(output.numel * weight.width)  # the bias of each row's expert, added in place
        return output

    gather_backward = ops.with_temporaries(x.numel * x.width)  # it adds into zeros, out of place
    selected = ops.new(rows * experts.hidden, x.width, ops.node((x,), gather_backward, saved=(order,)))
    hidden = _gate(ops, product(selected, experts.gate_up), experts)
    hidden = product(hidden, experts.down)
    if not ops.workload.experts_unsort_first:
        return _weighted_and_unsorted(ops, hidden, shares, like=x)
    if not ops.workload.compiled:
        hidden = ops.saving_input(hidden)  # back in token order
    return weighted_sum(ops, hidden, shares, like=x)


def grouped_product(ops: Ops, x: Tensor, weight: Tensor, outputs: int, inner: int) -> Tensor:
    """Each expert's rows by its own slice of a stacked weight. Autocast does not apply to it."""
    return ops.matmul(ops.cast(x, weight.width), weight, outputs, inner=inner, grouped=True)


def weighted_sum(ops: Ops, hidden: Tensor, shares: Tensor, *, like: Tensor) -> Tensor:
    """Adds up each token's experts by their shares, a chunk of tokens at a time."""
    width = max(hidden.width, shares.width)
    chunks = -(-hidden.numel * width // _WEIGHTED_SUM_CHUNK_BYTES)
    weighted_chunk = hidden.numel * width // chunks
    # Beside the gradient that it returns, backward holds either both products of a chunk, or the chunks'
    # gradients until they are joined.
    gradient = hidden.numel * hidden.width
    both_products = 2 * weighted_chunk - gradient
    unjoined_gradients = gradient if chunks > 1 else 0
    backward = ops.with_temporaries(max(both_products, unjoined_gradients))
    node = ops.node((hidden, shares), backward, saved=(hidden, shares))
    with hold(ops.allocate(weighted_chunk)):
        return ops.cast(ops.new(like.numel, width, node), like.width)


def _weighted_and_unsorted(ops: Ops, hidden: Tensor, shares: Tensor, *, like: Tensor) -> Tensor:
    """Earlier releases weight all the rows at once, put them back in token order, and add up each token's."""
    weighted = ops.mul(hidden, shares)
    gather_backward = ops.with_temporaries(weighted.numel * weighted.width)
    weighted = ops.new(weighted.numel, weighted.width, ops.node((weighted,), gather_backward))
    return ops.cast(ops.mean(weighted, like.numel), like.width)


def _gate(ops: Ops, gate_up: Tensor, experts: Experts) -> Tensor:
    half = gate_up.numel // 2
    if ops.workload.compiled:
        return ops.new(half, gate_up.width, ops.node((gate_up,), ops.fresh, saved=(gate_up,)))
    if experts.style != "gpt_oss":
        gate, up = ops.split(gate_up, half, half)
        return ops.mul(activate(ops, gate, experts.activation), up)
    gate = ops.saving_input(ops.slice(gate_up, half))  # clamped
    up = ops.saving_input(ops.slice(gate_up, half))  # clamped
    glu = ops.mul(gate, ops.saving_output(ops.scale(gate)))  # gate * sigmoid(alpha * gate)
    return ops.mul(ops.copy(up), glu)  # (up + 1) * glu
