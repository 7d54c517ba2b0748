"""Self-attention: the eager or fused kernel, between the projections and the output layer."""

from ckptlaunch.estimate.replay.linear import linear
from ckptlaunch.estimate.replay.ops import Ops
from ckptlaunch.estimate.replay.projections import project
from ckptlaunch.estimate.replay.ring import Ring, RingCost, ring_backward, ring_forward
from ckptlaunch.estimate.replay.tape import Node, Tensor, hold
from ckptlaunch.models.block_parts import Heads, SelfAttention
from ckptlaunch.spec.widths import HALF, SINGLE

_LARGEST_FLASH_HEAD = 256


def self_attention(ops: Ops, x: Tensor, attention: SelfAttention) -> tuple[Tensor, Tensor | None]:
    """Gives the output, and the attention weights, which eager attention returns to the block."""
    q, k, v, still_named = project(ops, x, attention)
    with hold(still_named):
        output, weights = attend(ops, q, k, v, attention)
        return linear(ops, output, attention.output), weights


def attend(
    ops: Ops, q: Tensor, k: Tensor, v: Tensor, attention: SelfAttention
) -> tuple[Tensor, Tensor | None]:
    """Attention alone, with none of its layers."""
    if ops.workload.attention == "eager":
        return _eager(ops, q, k, v, attention)
    return _fused(ops, q, k, v, attention), None


def _rotation_joins_parts(attention: SelfAttention) -> bool:
    """Whether q and k come out of a `cat`, which lays them out by head and not by token."""
    return attention.rotary in ("partial", "pairs")


def _expand(ops: Ops, x: Tensor, heads: Heads) -> Tensor:
    """Repeats keys or values for each query head. A single head is broadcast without a copy."""
    groups = heads.queries // heads.keys
    if groups == 1:
        return x
    if heads.keys == 1:
        return Tensor(x.storage, x.numel * groups, x.width, ops.node((x,), ops.fresh))
    return ops.copy(x, x.numel * groups)


def _eager(ops: Ops, q: Tensor, k: Tensor, v: Tensor, attention: SelfAttention) -> tuple[Tensor, Tensor]:
    workload = ops.workload
    heads = attention.heads
    rows = workload.tokens * heads.queries
    pairs = rows * workload.length

    def operand(x: Tensor, *, contiguous: bool) -> Tensor:
        """Prepares an input of matmul, which folds the batch into the heads and so copies a transposed one."""
        x = ops.autocast_down(x)
        return x if contiguous or workload.batch == 1 else ops.copy(x)

    k = _expand(ops, k, heads)
    v = _expand(ops, v, heads)
    repeated = 1 < heads.keys < heads.queries
    joined = _rotation_joins_parts(attention)
    scores = ops.matmul(
        operand(q, contiguous=joined), operand(k, contiguous=repeated or joined), pairs, inner=heads.size
    )
    if not workload.compiled:
        scores = ops.scale(scores)
        if attention.softcap:
            scores = ops.scale(scores)
            scores = ops.saving_output(scores)  # tanh
            scores = ops.scale(scores)
        scores = ops.add(scores, ops.shared_table(ops.widths.weights))  # the mask

    if workload.compiled:  # one kernel makes the weights, and its backward works from the scores
        weights = ops.dropout(ops.fused((scores,), scores.width, saved=(scores,)), active=attention.dropout)
    elif attention.sinks:
        with_sinks = ops.cat(scores, ops.weight(rows, scores.width, trained=False))
        with_sinks = ops.add(with_sinks, ops.mean(with_sinks, rows))  # less each row's maximum
        weights = ops.slice(_softmax_in_own_dtype(ops, with_sinks, pairs), pairs)
        weights = ops.cast(ops.dropout(weights, active=attention.dropout), v.width)
    else:
        scores = ops.cast(ops.softmax(scores, fp32=attention.fp32_softmax), q.width)
        weights = scores = ops.dropout(scores, active=attention.dropout)

    output = ops.matmul(
        ops.autocast_down(weights),
        operand(v, contiguous=repeated),
        rows * heads.value_size,
        inner=workload.length,
    )
    return ops.copy(output), weights  # made contiguous in token order


def _softmax_in_own_dtype(ops: Ops, scores: Tensor, pairs: int) -> Tensor:
    """A softmax that is given its input's dtype, so that autocast does not raise it."""
    if ops.autocast and scores.width == HALF:
        return ops.saving_output(scores, temporary_bytes=ops.scratch(pairs * HALF))
    return ops.softmax(scores, fp32=False)


def _uses_flash_kernel(ops: Ops, q: Tensor, attention: SelfAttention) -> bool:
    workload = ops.workload
    if workload.attention == "flash":
        return True
    return (
        workload.has_flash_kernel
        and not workload.has_mask(attention.window)
        and (ops.autocast or q.width == HALF)
        and attention.heads.value_size == attention.heads.size <= _LARGEST_FLASH_HEAD
    )


def _fused(ops: Ops, q: Tensor, k: Tensor, v: Tensor, attention: SelfAttention) -> Tensor:
    """SDPA's flash or memory-efficient kernel, or FlashAttention."""
    workload = ops.workload
    flash = _uses_flash_kernel(ops, q, attention)
    unpads = workload.attention == "flash" and workload.padded
    if workload.attention == "sdpa" and (workload.always_expands_keys or not flash):
        k = _expand(ops, k, attention.heads)
        v = _expand(ops, v, attention.heads)
    with hold(k, v):  # the casts happen inside the call that these are passed to
        q, k, v = (ops.cast(x, HALF) if flash else ops.autocast_down(x) for x in (q, k, v))
        if unpads:
            q, k, v = (ops.gather(x, x.numel) for x in (q, k, v))
        # Each layer turns the shared boolean mask into an additive one of its own.
        masked_pairs = workload.tokens * workload.length if workload.has_mask(attention.window) else 0
        mask = ops.new(masked_pairs, q.width)
        rows = workload.tokens * attention.heads.queries
        output = ops.new(rows * attention.heads.value_size, q.width)
        logsumexp = ops.new(rows, SINGLE)

        width = q.width
        flops = _fused_flops(ops, attention)
        scratch = ops.scratch(_backward_scratch(q, k, flash=flash))
        ring = Ring(
            queries=q.numel,
            keys_and_values=k.numel + v.numel,
            width=width,
            ranks=workload.context,
            gathers=workload.ring_gathers_keys,
        )
        if ring.ranks > 1:
            _go_round(
                ops,
                ring_forward(ring, ops.scratch(ring.shard_bytes)),
                sent=ring.sent_in_forward,
                made=output.numel * width,
            )

        def backward(grad: Tensor, node: Node) -> list[Tensor]:
            ops.attention_flops[width] += flops * 5 // 2  # five products, where forward has two
            if ring.ranks > 1:
                _go_round(ops, ring_backward(ring, scratch), sent=ring.sent_in_backward)
            with hold(ops.allocate(scratch)):
                return ops.fresh(grad, node)

        ops.attention_flops[width] += flops
        output.node = ops.node((q, k, v), backward, saved=(q, k, v, output, logsumexp, mask))
        # Flash lays its output out like q, so it may have to be put back in token order.
        # So may a ring's, which is joined from halves.
        is_reordered = unpads or ring.ranks > 1 or (flash and _rotation_joins_parts(attention))
        return ops.copy(output) if is_reordered else output


def _go_round(ops: Ops, cost: RingCost, *, sent: int, made: int = 0) -> None:
    """Counts a ring's turns. `made` is the bytes of its results that are on the tape already."""
    ops.reach(cost.peak - made)
    ops.written += cost.written
    ops.kernels += cost.kernels
    ops.sent += sent


def _fused_flops(ops: Ops, attention: SelfAttention) -> int:
    """The work of the kernel's forward. Without a mask it skips the keys that a query cannot see."""
    workload = ops.workload
    heads = attention.heads
    visible = workload.length
    if not workload.has_mask(attention.window):
        visible = min(workload.sequence_length // 2 + 1, attention.window or workload.sequence_length)
    return 2 * workload.tokens * visible * heads.queries * (heads.size + heads.value_size)


def _backward_scratch(q: Tensor, k: Tensor, *, flash: bool) -> int:
    fp32_query_gradient = q.numel * SINGLE if q.width == HALF else 0
    # Flash makes the gradients of k and v for every query head, and then sums each group's.
    unsummed_gradients = 2 * q.numel * HALF if flash and k.numel < q.numel else 0
    return fp32_query_gradient + unsummed_gradients
