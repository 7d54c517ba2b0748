"""Self-attention: projections, rotary embedding, and the eager or fused kernel."""

from ckptlaunch.estimate.replay.layers import linear, norm
from ckptlaunch.estimate.replay.ops import Ops
from ckptlaunch.estimate.replay.tape import Node, Storage, Tensor
from ckptlaunch.models.shape import Block, Decoder

_LARGEST_FLASH_HEAD = 256


def attention(ops: Ops, x: Tensor, block: Block, decoder: Decoder) -> tuple[Tensor, Tensor | None]:
    """The output, and the attention weights, which eager attention returns to the block."""
    if decoder.qkv == "latent":
        q, k, v, *_locals = _latent_projections(ops, x, block, decoder)
    else:
        q, k, v, *_locals = _projections(ops, x, block, decoder)
        if decoder.rotary != "none":
            q, k = _rotate(ops, q, decoder), _rotate(ops, k, decoder)
    if ops.workload.attention == "eager":
        output, weights = _eager(ops, q, k, v, decoder)
    else:
        output, weights = _fused(ops, q, k, v, block, decoder), None
    return linear(ops, output, block.attention[-1]), weights


def _projections(ops: Ops, x: Tensor, block: Block, decoder: Decoder) -> list[Tensor]:
    if decoder.qkv == "separate":
        q, k, v = (linear(ops, x, layer) for layer in block.attention[:3])
        if decoder.qk_norm:
            per_head = decoder.qk_norm == "head"
            q = norm(ops, q, decoder.head_dim * (1 if per_head else decoder.heads))
            k = norm(ops, k, decoder.head_dim * (1 if per_head else decoder.kv_heads))
        return [q, k, v]
    qkv = linear(ops, x, block.attention[0])
    if ops.workload.returns_cache:
        ops.until_forward_ends.append(qkv.storage)
    sizes = [
        ops.workload.tokens * decoder.head_dim * heads
        for heads in (decoder.heads, decoder.kv_heads, decoder.kv_heads)
    ]
    return ops.split(qkv, *sizes) if decoder.qkv == "split" else [ops.slice(qkv, size) for size in sizes]


def _latent_projections(ops: Ops, x: Tensor, block: Block, decoder: Decoder) -> list[Tensor]:
    """DeepSeek's: keys and values are expanded from one low-rank vector. Returns its live locals too."""
    tokens, heads = ops.workload.tokens, decoder.heads
    *query_layers, compress, expand, _ = block.attention
    q = linear(ops, x, query_layers[0])
    if len(query_layers) == 2:
        q = linear(ops, norm(ops, q, query_layers[0].outputs), query_layers[1])
    plain = tokens * heads * (decoder.head_dim - decoder.rotary_dim)
    q_plain, q_rotary = ops.split(q, plain, q.numel - plain)
    latent, k_rotary = ops.split(
        linear(ops, x, compress), tokens * expand.inputs, tokens * decoder.rotary_dim
    )
    normed = norm(ops, latent, expand.inputs)
    q_rotary, k_rotary = _rotate(ops, q_rotary, decoder), _rotate(ops, k_rotary, decoder)
    query = ops.cat(q_plain, q_rotary)
    k_plain, v = ops.split(linear(ops, normed, expand), plain, tokens * heads * decoder.value_dim)
    key = ops.new(query.numel, k_plain.width, ops.node((k_plain, k_rotary), ops.fresh))
    return [query, key, v, q, latent, normed, q_rotary, k_rotary]


def _rotate(ops: Ops, x: Tensor, decoder: Decoder) -> Tensor:
    table = Tensor(
        None, 1, 4 if decoder.rotary == "fp32" else ops.widths.weights
    )  # cos or sin, shared by all blocks
    if decoder.rotary == "pairs":
        a, b = ops.split(x, x.numel // 2, x.numel // 2)
        rotated = ops.cat(*(ops.add(ops.mul(a, table), ops.mul(b, table)) for _ in range(2)))
        return ops.cast(rotated, x.width) if decoder.qkv == "latent" else rotated
    part = ops.slice(x, x.numel // decoder.head_dim * decoder.rotary_dim)
    half = part.numel // 2
    rotated = ops.add(
        ops.mul(part, table), ops.mul(ops.cat(ops.scale(ops.slice(part, half)), ops.slice(part, half)), table)
    )
    if decoder.rotary == "partial":
        return ops.cat(rotated, ops.slice(x, x.numel - part.numel))
    return ops.cast(rotated, x.width) if decoder.rotary == "fp32" else rotated


def _expand(ops: Ops, x: Tensor, decoder: Decoder) -> Tensor:
    """Keys or values repeated for each query head. A single head is broadcast without a copy."""
    groups = decoder.heads // decoder.kv_heads
    if groups == 1:
        return x
    if decoder.kv_heads == 1:
        return Tensor(x.storage, x.numel * groups, x.width, ops.node((x,), ops.fresh))
    return ops.copy(x, x.numel * groups)


def _eager(ops: Ops, q: Tensor, k: Tensor, v: Tensor, decoder: Decoder) -> tuple[Tensor, Tensor]:
    workload = ops.workload
    pairs = workload.tokens * workload.length * decoder.heads

    def operand(x: Tensor, contiguous: bool) -> Tensor:
        """matmul folds the batch into the heads, which copies a transposed tensor."""
        x = ops.lower(x)
        return x if contiguous or workload.batch == 1 else ops.copy(x)

    k, v = _expand(ops, k, decoder), _expand(ops, v, decoder)
    repeated, joined = 1 < decoder.kv_heads < decoder.heads, decoder.rotary in ("partial", "pairs")
    scores = ops.scale(
        ops.matmul(operand(q, joined), operand(k, repeated or joined), pairs, decoder.head_dim)
    )
    if decoder.score_softcap:
        scores = ops.scale(scores)
        scores = ops.saving_output(scores)
        scores = ops.scale(scores)
    scores = ops.add(scores, Tensor(None, 1, ops.widths.weights))  # the mask, shared by all blocks
    if decoder.sinks:
        with_sinks = ops.cat(scores, ops.weight(workload.tokens * decoder.heads, scores.width, False))
        with_sinks = ops.add(
            with_sinks, ops.scale(with_sinks, workload.tokens * decoder.heads)
        )  # less the maximum
        weights = ops.slice(
            ops.softmax(with_sinks, False)
            if with_sinks.width == 4 or not ops.autocast
            else ops.saving_output(with_sinks, temporary_bytes=ops.scratch(2 * pairs)),
            pairs,
        )
        weights = ops.cast(ops.dropout(weights, decoder.attention_dropout), v.width)
    else:
        scores = ops.cast(ops.softmax(scores, decoder.fp32_softmax), q.width)
        weights = scores = ops.dropout(scores, decoder.attention_dropout)
    outputs = workload.tokens * decoder.heads * decoder.value_dim
    return ops.copy(ops.matmul(ops.lower(weights), operand(v, repeated), outputs, workload.length)), weights


def _fused(ops: Ops, q: Tensor, k: Tensor, v: Tensor, block: Block, decoder: Decoder) -> Tensor:
    """SDPA's flash or memory-efficient kernel, or FlashAttention. They save q, k, v, the output and its logsumexp."""
    workload = ops.workload
    masked, unpads = workload.has_mask(block.window), workload.attention == "flash" and workload.padded
    flash = workload.attention == "flash" or (
        workload.has_flash_kernel
        and not masked
        and (ops.autocast or q.width == 2)
        and decoder.value_dim == decoder.head_dim <= _LARGEST_FLASH_HEAD
    )
    if workload.attention == "sdpa" and not (flash and workload.grouped_queries):
        k, v = _expand(ops, k, decoder), _expand(ops, v, decoder)
    _before_casts = (k, v)
    q, k, v = (ops.cast(x, 2) if flash else ops.lower(x) for x in (q, k, v))
    if unpads:
        q, k, v = ops.scale(q), ops.scale(k), ops.scale(v)
    # Each layer turns the shared boolean mask into an additive one of its own.
    mask = ops.new(workload.tokens * workload.length * masked, q.width)
    visible = workload.length if masked else min(workload.length // 2 + 1, block.window or workload.length)
    width, flops = (
        q.width,
        2 * workload.tokens * visible * decoder.heads * (decoder.head_dim + decoder.value_dim),
    )
    # Backward accumulates dq in fp32, and flash makes dk and dv for every query head before summing them.
    scratch = ops.scratch(4 * q.numel * (width == 2) + 4 * q.numel * (flash and k.numel < q.numel))

    def backward(grad: Tensor, node: Node) -> list[Tensor]:
        ops.attention_flops[width] += flops * 5 // 2
        _scratch = Storage(ops, scratch)
        return ops.fresh(grad, node)

    ops.attention_flops[width] += flops
    output = ops.new(workload.tokens * decoder.heads * decoder.value_dim, width)
    logsumexp = ops.new(workload.tokens * decoder.heads, 4)
    output.node = ops.node((q, k, v), backward, (q, k, v, output, logsumexp, mask))
    # Flash lays its output out like q, and a q that was joined from parts is not in token order.
    return ops.copy(output) if unpads or (flash and decoder.rotary in ("partial", "pairs")) else output
