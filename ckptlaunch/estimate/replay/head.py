"""The final norm, the head and the loss: where the copies of the logits live."""

from typing import NamedTuple

from ckptlaunch.estimate.replay import losses
from ckptlaunch.estimate.replay.linear import linear
from ckptlaunch.estimate.replay.norms import stream_norm
from ckptlaunch.estimate.replay.ops import Ops
from ckptlaunch.estimate.replay.pieces import in_pieces
from ckptlaunch.estimate.replay.tape import Node, Tensor
from ckptlaunch.estimate.replay.transformers4 import shifted_cross_entropy
from ckptlaunch.libraries.chunked_loss import loss_chunks
from ckptlaunch.spec.widths import SINGLE


class HeadOutput(NamedTuple):
    loss: Tensor
    logits: Tensor | None = None  # if the model's output holds the vocabulary's


def final_norm(ops: Ops, x: Tensor) -> Tensor:
    layer = ops.recipe.shape.final_norm
    assert layer is not None
    return stream_norm(ops, x, layer)


def head(ops: Ops, x: Tensor) -> HeadOutput:
    code = ops.workload.loss
    if code == "hidden":
        return HeadOutput(x)
    if code == "recomputed":
        chunks = loss_chunks(ops.workload.tokens)
        return HeadOutput(ops.mean(in_pieces(ops, x, _loss_of_each_token, pieces=chunks), 1))

    weight = head_weight(ops)
    if code == "chunked":
        return HeadOutput(losses.chunked(ops, x, weight))
    if code == "tiled":
        return HeadOutput(losses.tiled(ops, x, weight))
    if code == "tiled_divergence":
        return HeadOutput(losses.tiled_divergence(ops, _completions(ops, x), weight))
    if code == "selective":
        logits = ops.autocast_up(_logits(ops, _completions(ops, x), weight))  # accelerate widens them
        return HeadOutput(losses.selective(ops, logits))
    if code == "liger":
        return HeadOutput(losses.liger(ops, x, weight))

    logits = _logits(ops, x, weight)
    if code == "score":
        return HeadOutput(ops.mean(logits, 1))
    if code == "none":
        return HeadOutput(loss=logits, logits=logits)
    if code == "cross_entropy":
        return HeadOutput(losses.negative_log_likelihood(ops, ops.cast(logits, SINGLE)), logits)
    if code == "half":
        logits = ops.autocast_up(logits)  # by autocast for the loss, or by accelerate on their way out
        return HeadOutput(losses.in_own_width(ops, logits), logits)
    if code == "divergence":
        logits = ops.autocast_up(logits)  # accelerate returns fp32 outputs from autocast
        return HeadOutput(losses.divergence(ops, logits), logits)
    if code == "shifted_after_upcast":
        logits = ops.cast(logits, SINGLE)
    return HeadOutput(shifted_cross_entropy(ops, logits), logits)


def _completions(ops: Ops, x: Tensor) -> Tensor:
    """A copy of the hidden states that predict the generated tokens."""
    workload = ops.workload
    return ops.copy(ops.slice(x, x.numel // workload.length * workload.completion))


def _loss_of_each_token(ops: Ops, x: Tensor) -> Tensor:
    logits = ops.cast(_logits(ops, x, head_weight(ops)), SINGLE)
    return losses.in_own_width(ops, logits, results=x.numel // ops.recipe.shape.hidden)


def head_weight(ops: Ops) -> Tensor:
    layer = ops.recipe.head
    weight = ops.weight(layer.inputs * layer.outputs, ops.widths.weights, trained=ops.recipe.trains(layer))

    def wait_for_embedding(grad: Tensor, node: Node) -> list[Tensor]:
        """Keeps a tied weight's gradient, which is not finished until the embedding adds its own."""
        ops.until_backward_ends.append(grad.storage)
        return []

    if ops.recipe.tied and weight.node:
        weight.node.backward = wait_for_embedding
    return weight


def _logits(ops: Ops, x: Tensor, weight: Tensor) -> Tensor:
    shape = ops.recipe.shape
    logits = linear(ops, x, ops.recipe.head, weight)
    if shape.scaled_logits:
        logits = ops.scale(logits)
    if shape.logit_softcap:
        logits = ops.scale(logits)
        logits = ops.saving_output(logits)  # tanh
        logits = ops.scale(logits)
    return logits
