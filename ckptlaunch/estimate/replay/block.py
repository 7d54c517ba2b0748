"""One block, and the embeddings before the first."""

from collections.abc import Callable
from typing import Any

from ckptlaunch.estimate.replay.attention import self_attention
from ckptlaunch.estimate.replay.experts import mixture
from ckptlaunch.estimate.replay.mlp import block_mlp
from ckptlaunch.estimate.replay.norms import stream_norm
from ckptlaunch.estimate.replay.ops import Ops
from ckptlaunch.estimate.replay.tape import Tensor, hold
from ckptlaunch.models.block_parts import Block, Experts, Mlp, SelfAttention

# The code of each kind of part. A mixer gives its output, and whatever else it returns to the block.
_MIXERS: dict[type, Callable[[Ops, Tensor, Any], tuple[Tensor, Tensor | None]]] = {
    SelfAttention: self_attention
}
_FEED_FORWARDS: dict[type, Callable[[Ops, Tensor, Any], Tensor]] = {Mlp: block_mlp, Experts: mixture}


def decoder_block(ops: Ops, x: Tensor, block: Block) -> Tensor:
    mix = _MIXERS[type(block.mixer)]
    feed = _FEED_FORWARDS[type(block.feed_forward)]
    normed = _enter_branch(ops, x, block)
    mixed, also_returned = mix(ops, normed, block.mixer)
    with hold(also_returned):
        if block.wiring == "shared":
            mixed = _leave_branch(ops, mixed, block)
            fed = _leave_branch(ops, feed(ops, normed, block.feed_forward), block)
            return ops.add(ops.add(fed, mixed), x)

        del normed
        mixed = _leave_branch(ops, mixed, block)
        if block.wiring == "parallel":
            fed = _leave_branch(ops, feed(ops, _enter_branch(ops, x, block), block.feed_forward), block)
            return ops.add(ops.add(fed, mixed), x)

        residual = _residual_sum(ops, x, mixed)
        if not block.holds_mixer_output:
            del mixed
        if _drops_inside_tiles(ops, block):
            block = block._replace(dropout=False)
        fed = _leave_branch(ops, feed(ops, _enter_branch(ops, residual, block), block.feed_forward), block)
        return ops.add(residual, fed)


def _residual_sum(ops: Ops, x: Tensor, branch: Tensor) -> Tensor:
    total = ops.add(x, branch)
    if ops.workload.compiled and ops.workload.mlp_tiles == 1 and branch.width < total.width:
        total.storage = branch.storage  # inductor keeps the narrower of the two, and adds it up again
    return total


def _drops_inside_tiles(ops: Ops, block: Block) -> bool:
    return ops.workload.mlp_tiles > 1 and isinstance(block.feed_forward, Mlp) and block.feed_forward.dropout


def _enter_branch(ops: Ops, x: Tensor, block: Block) -> Tensor:
    return x if block.wiring == "post" else stream_norm(ops, x, block.norm)


def _leave_branch(ops: Ops, x: Tensor, block: Block) -> Tensor:
    if block.wiring in ("post", "sandwich"):
        x = stream_norm(ops, x, block.norm)
    x = ops.dropout(x, active=block.dropout)
    return ops.scale(x) if block.scaled_branches else x


def embeddings(ops: Ops) -> Tensor:
    recipe = ops.recipe
    shape = recipe.shape
    table = ops.weight(shape.vocab * shape.hidden, ops.widths.weights, trained=recipe.trains_embedding)
    x = ops.gather(table, ops.workload.tokens * shape.hidden)
    if shape.scaled_embedding:
        x = ops.scale(x)
    if shape.positions:
        positions = ops.weight(shape.positions * shape.hidden, ops.widths.weights, trained=recipe.full)
        x = ops.add(x, ops.gather(positions, ops.workload.length * shape.hidden))
    return ops.dropout(x, active=shape.embedding_dropout)
