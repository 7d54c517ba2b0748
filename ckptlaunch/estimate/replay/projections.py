"""From hidden states to queries, keys and values, with the rotary embedding applied."""

from typing import NamedTuple

from ckptlaunch.estimate.replay.linear import linear
from ckptlaunch.estimate.replay.norms import norm
from ckptlaunch.estimate.replay.ops import Ops
from ckptlaunch.estimate.replay.tape import Tensor
from ckptlaunch.models.block_parts import (
    Heads,
    JoinedProjections,
    LatentProjections,
    SelfAttention,
    SeparateProjections,
)
from ckptlaunch.spec.widths import SINGLE


class Projected(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    # The real code's other variables, which live until attention returns.
    still_named: tuple[Tensor, ...] = ()


def project(ops: Ops, x: Tensor, attention: SelfAttention) -> Projected:
    layers = attention.projections
    if isinstance(layers, LatentProjections):
        return _latent(ops, x, layers, attention)
    if isinstance(layers, JoinedProjections):
        q, k, v = _joined(ops, x, layers, attention.heads)
    else:
        q, k, v = _separate(ops, x, layers)
    if attention.rotary != "none":
        q, k = _rotate(ops, q, attention), _rotate(ops, k, attention)  # one call, which holds both inputs
    return Projected(q, k, v)


def _separate(ops: Ops, x: Tensor, layers: SeparateProjections) -> list[Tensor]:
    q = linear(ops, x, layers.query)
    k = linear(ops, x, layers.key)
    v = linear(ops, x, layers.value)
    if layers.query_norm:
        q = norm(ops, q, layers.query_norm)
    if layers.key_norm:
        k = norm(ops, k, layers.key_norm)
    return [q, k, v]


def _joined(ops: Ops, x: Tensor, layers: JoinedProjections, heads: Heads) -> list[Tensor]:
    qkv = linear(ops, x, layers.qkv)
    if layers.cached_in_transformers4 and ops.workload.caches_while_training:
        ops.until_forward_ends.append(qkv.storage)
    sizes = [ops.workload.tokens * count * heads.size for count in (heads.queries, heads.keys, heads.keys)]
    if layers.cut_by == "split":
        return ops.split(qkv, *sizes)
    return [ops.slice(qkv, size) for size in sizes]


def _latent(ops: Ops, x: Tensor, layers: LatentProjections, attention: SelfAttention) -> Projected:
    """Only a part of each query and key is rotated, and one rotated key part serves all heads."""
    tokens = ops.workload.tokens
    heads = attention.heads
    unrotated = tokens * heads.queries * (heads.size - heads.rotary_size)
    values = tokens * heads.queries * heads.value_size

    q = linear(ops, x, layers.compress_query or layers.query)
    if layers.query_norm:
        q = linear(ops, norm(ops, q, layers.query_norm), layers.query)
    q_unrotated, q_rotated = ops.split(q, unrotated, q.numel - unrotated)
    latent, k_rotated = ops.split(
        linear(ops, x, layers.compress), tokens * layers.latent_norm.size, tokens * heads.rotary_size
    )
    normed = norm(ops, latent, layers.latent_norm)
    q_rotated, k_rotated = _rotate(ops, q_rotated, attention), _rotate(ops, k_rotated, attention)
    query = ops.cat(q_unrotated, q_rotated)
    k_unrotated, v = ops.split(linear(ops, normed, layers.expand), unrotated, values)
    key = ops.new(query.numel, k_unrotated.width, ops.node((k_unrotated, k_rotated), ops.fresh))
    return Projected(query, key, v, still_named=(q, latent, normed, q_rotated, k_rotated))


def _rotate(ops: Ops, x: Tensor, attention: SelfAttention) -> Tensor:
    if ops.workload.liger.rotary:  # what is cut from a joined projection is first made contiguous
        return ops.in_place(ops.copy(x) if isinstance(attention.projections, JoinedProjections) else x)
    if ops.workload.compiled:
        return ops.fused((x,), x.width)
    cos = sin = ops.shared_table(rotary_table_width(attention, ops.widths.weights))
    if attention.rotary == "pairs":
        a, b = ops.split(x, x.numel // 2, x.numel // 2)
        rotated = ops.cat(
            ops.add(ops.mul(a, cos), ops.mul(b, sin)),
            ops.add(ops.mul(a, sin), ops.mul(b, cos)),
        )
        return ops.cast(rotated, x.width) if isinstance(attention.projections, LatentProjections) else rotated

    part = ops.slice(x, x.numel // attention.heads.size * attention.heads.rotary_size)
    rotated = ops.add(ops.mul(part, cos), ops.mul(_rotate_half(ops, part), sin))
    if attention.rotary == "partial":
        return ops.cat(rotated, ops.slice(x, x.numel - part.numel))
    return ops.cast(rotated, x.width) if attention.rotary == "fp32" else rotated


def _rotate_half(ops: Ops, x: Tensor) -> Tensor:
    """`cat(-x2, x1)`, of the two halves of each head."""
    half = x.numel // 2
    return ops.cat(ops.scale(ops.slice(x, half)), ops.slice(x, half))


def rotary_table_width(attention: SelfAttention, weight_width: int) -> int:
    return SINGLE if attention.rotary == "fp32" else weight_width
