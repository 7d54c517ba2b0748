"""The final norm, the head and the loss: where the copies of the logits live."""

from typing import NamedTuple

from ckptlaunch.estimate.replay.layers import linear, norm
from ckptlaunch.estimate.replay.ops import Ops
from ckptlaunch.estimate.replay.tape import Node, Storage, Tensor
from ckptlaunch.models.shape import Decoder

_TRL_TILE = (4096, 32768)  # tokens and vocabulary entries of the logits that TRL's loss holds at once


class HeadOutput(NamedTuple):
    loss: Tensor
    logits: Tensor | None


def head(ops: Ops, x: Tensor, decoder: Decoder) -> HeadOutput:
    recipe, code = ops.recipe, ops.workload.loss
    layer = recipe.head
    weight = ops.weight(layer.inputs * layer.outputs, ops.widths.weights, recipe.trains(layer))
    if recipe.tied and weight.node:
        weight.node.backward = lambda grad, _: _wait_for_embedding(ops, grad)
    if code in ("tiled", "liger"):
        return HeadOutput((_tiled if code == "tiled" else _liger)(ops, x, weight), None)
    logits = linear(ops, x, layer, weight)
    if decoder.scaled_logits:
        logits = ops.scale(logits)
    if decoder.logit_softcap:
        logits = ops.scale(logits)
        logits = ops.saving_output(logits)
        logits = ops.scale(logits)
    if code == "reward":
        return HeadOutput(ops.scale(logits, 1), None)
    if code in ("distill", "shifted_upcast_first") and (ops.autocast or code != "distill"):
        logits = ops.cast(logits, 4)  # for distillation, accelerate returns fp32 outputs
    if code == "logits":
        return HeadOutput(logits, logits)
    return HeadOutput(_divergence(ops, logits) if code == "distill" else _cross_entropy(ops, logits), logits)


def final_norm(ops: Ops, x: Tensor) -> Tensor:
    return norm(ops, x, ops.recipe.shape.hidden)


def _wait_for_embedding(ops: Ops, grad: Tensor) -> list[Tensor]:
    """A tied weight's gradient is not finished until the embedding adds its own, at the very end."""
    ops.held.append(grad.storage)
    return []


def _cross_entropy(ops: Ops, logits: Tensor) -> Tensor:
    workload = ops.workload
    wide = logits if workload.loss == "shifted_as_is" else ops.cast(logits, 4)
    shifted = wide
    if workload.loss != "plain":
        shifted = ops.slice(wide, wide.numel - wide.numel // workload.length)
        shifted = ops.copy(shifted) if workload.batch > 1 else shifted
    log_probabilities = ops.saving_output(ops.raised(shifted))
    return ops.new(1, 4, ops.node((log_probabilities,), ops.fresh, (log_probabilities,)))


def _tiled(ops: Ops, x: Tensor, weight: Tensor) -> Tensor:
    """TRL's loss: one tile of logits at a time, recomputed in backward into fp32 gradient buffers."""
    shape, tokens = ops.recipe.shape, ops.workload.tokens
    width = 2 if ops.autocast else x.width
    rows, columns = min(tokens, _TRL_TILE[0]), _TRL_TILE[1]
    casts = (
        shape.hidden
        * width
        * (rows * (x.width != width) + min(columns, shape.vocab) * (weight.width != width))
    )
    flops = 2 * tokens * weight.numel

    def backward(grad: Tensor, node: Node) -> list[Tensor]:
        ops.flops[width] += flops * (1 + len(node.inputs))
        buffers = [ops.new(numel, 4) for _, numel, _ in node.inputs]
        _tile = Storage(ops, rows * columns * width + casts)
        return [ops.cast(buffer, edge[2]) for buffer, edge in zip(buffers, node.inputs, strict=True)]

    labelled = ops.new(x.numel, x.width, ops.node((x,), ops.with_temporaries(2 * x.numel * x.width)))
    ops.flops[width] += flops
    _tile = Storage(ops, rows * columns * width + casts)
    return ops.new(tokens, 4, ops.node((labelled, weight), backward, (labelled,)))


def _liger(ops: Ops, x: Tensor, weight: Tensor) -> Tensor:
    """Liger's loss: both gradients are made in forward, from chunks of logits about the size of `x`."""
    shape, tokens = ops.recipe.shape, ops.workload.tokens
    width = 2 if ops.autocast else x.width
    rows = min(1 << (-(-tokens // -(-shape.vocab // shape.hidden)) - 1).bit_length(), tokens)
    gradients = [ops.new(tensor.numel, tensor.width) for tensor in (x, weight) if tensor.node]
    ops.flops[width] += 2 * tokens * weight.numel * (1 + len(gradients))
    lowered = weight.numel * width * (weight.width != width)
    weight_product = (
        weight.numel * (width + 4) * (weight.node is not None)
    )  # each chunk's share, then its fp32 copy
    _chunk = Storage(ops, 2 * rows * shape.vocab * width + lowered + weight_product)

    def backward(grad: Tensor, node: Node) -> list[Tensor]:
        return [gradients.pop(0) for _ in node.inputs]

    return ops.new(1, 4, ops.node((x, weight), backward))


def _divergence(ops: Ops, logits: Tensor) -> Tensor:
    """TRL's generalised Jensen-Shannon divergence between the student's and the teacher's logits."""
    teacher_logits = ops.new(logits.numel, logits.width)
    shifted = logits.numel - logits.numel // ops.workload.length
    student_scaled, teacher_scaled = ops.scale(ops.slice(logits, shifted)), ops.scale(teacher_logits, shifted)
    student, teacher = ops.saving_output(student_scaled), ops.scale(teacher_scaled)
    both = ops.cat(ops.copy(student), ops.copy(teacher))
    ops.new(ops.scratch(both.numel + shifted), both.width)  # logsumexp's shifted copy and maxima
    mixture = ops.new(shifted, both.width)
    mixture.node = ops.node((both,), ops.with_temporaries(both.numel * both.width), (both, mixture))
    del both
    kl_teacher, kl_student = (ops.mul(ops.saving_output(p), ops.add(p, mixture)) for p in (teacher, student))
    divergence = ops.add(ops.scale(kl_teacher), ops.scale(kl_student))
    return ops.scale(ops.scale(divergence), 1)
