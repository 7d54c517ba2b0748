"""One decoder block, and the embeddings before the first."""

from ckptlaunch.estimate.replay.attention import attention
from ckptlaunch.estimate.replay.experts import mixture
from ckptlaunch.estimate.replay.layers import mlp, norm
from ckptlaunch.estimate.replay.ops import Ops
from ckptlaunch.estimate.replay.tape import Tensor
from ckptlaunch.models.shape import Block, Decoder


def decoder_block(ops: Ops, x: Tensor, block: Block, decoder: Decoder) -> Tensor:
    hidden, layout = ops.recipe.shape.hidden, decoder.residual

    def before(x: Tensor) -> Tensor:
        return x if layout == "post" else norm(ops, x, hidden)

    def after(x: Tensor) -> Tensor:
        x = norm(ops, x, hidden) if layout in ("post", "sandwich") else x
        x = ops.dropout(x, decoder.residual_dropout)
        return ops.scale(x) if decoder.scaled_residual else x

    def feed_forward(x: Tensor) -> Tensor:
        return mixture(ops, x, block, block.experts) if block.experts else mlp(ops, x, block.mlp)

    normed = before(x)
    attended, _attention_weights = attention(ops, normed, block, decoder)
    if layout != "shared":
        del normed
    attended = after(attended)
    if layout in ("shared", "parallel"):
        fed = after(feed_forward(normed if layout == "shared" else before(x)))
        return ops.add(ops.add(fed, attended), x)
    residual = ops.add(x, attended)
    if decoder.qkv != "split":  # the GPT families keep it in a variable of its own
        del attended
    return ops.add(residual, after(feed_forward(before(residual))))


def embeddings(ops: Ops, decoder: Decoder) -> Tensor:
    recipe, workload = ops.recipe, ops.workload
    shape, width = recipe.shape, ops.widths.weights
    x = ops.scale(
        ops.weight(shape.vocab * shape.hidden, width, recipe.trains_embedding), workload.tokens * shape.hidden
    )
    if decoder.scaled_embedding:
        x = ops.scale(x)
    if shape.positions:
        table = ops.weight(shape.positions * shape.hidden, width, recipe.full)
        x = ops.add(x, ops.scale(table, workload.length * shape.hidden))
    return ops.dropout(x, decoder.embedding_dropout)
