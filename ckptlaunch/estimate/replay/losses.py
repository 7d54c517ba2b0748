"""The losses. The fused ones take the hidden states and the head's weight, and never hold the whole logits."""

from ckptlaunch.estimate.replay.ops import Ops
from ckptlaunch.estimate.replay.tape import Node, Tensor, hold
from ckptlaunch.libraries.chunked_loss import chunk_tokens, loss_chunks
from ckptlaunch.spec.widths import HALF, SINGLE

# The most of the logits that TRL's loss holds at once.
_TILE_TOKENS = 4096
_TILE_VOCAB = 32768

# How often torch's chunked loss writes each logit: the product, less its row's maximum, and its exponential.
_FORWARD_SWEEPS = 3
_BACKWARD_SWEEPS = 4  # those, and its scaling into a gradient
_KERNELS_PER_CHUNK = 15


def negative_log_likelihood(ops: Ops, logits: Tensor) -> Tensor:
    """`F.cross_entropy`."""
    return _picked(ops, ops.saving_output(ops.autocast_up(logits)), results=1)


def in_own_width(ops: Ops, logits: Tensor, *, results: int = 1) -> Tensor:
    """`F.cross_entropy` where autocast does not widen the logits. It gives one loss, or one for each token."""
    return _picked(ops, ops.saving_output(logits), results=results)


def _picked(ops: Ops, log_probabilities: Tensor, *, results: int) -> Tensor:
    return ops.new(results, SINGLE, ops.node((log_probabilities,), ops.fresh, saved=(log_probabilities,)))


def chunked(ops: Ops, x: Tensor, weight: Tensor) -> Tensor:
    """torch's `linear_cross_entropy`: one buffer of logits serves each chunk, in forward and again in backward."""
    shape = ops.recipe.shape
    tokens = ops.workload.tokens
    width = HALF if ops.autocast else x.width
    x = ops.cast(x, width)
    weight = ops.cast(weight, width)
    flops = 2 * tokens * weight.numel
    rows = chunk_tokens(tokens)
    logit_width = HALF if width == HALF and ops.widths.fp16 else SINGLE
    logits = rows * shape.vocab * logit_width

    # A product takes the logits in the weight's width. The last chunk's copy lives until the next is made.
    narrowed = 2 * rows * shape.vocab * width if logit_width != width else 0
    labelled_rows = rows * shape.hidden * width
    temporaries = logits + narrowed + labelled_rows

    def count_sweeps(sweeps: int) -> None:
        ops.written += sweeps * tokens * shape.vocab * logit_width
        ops.kernels += loss_chunks(tokens) * _KERNELS_PER_CHUNK

    def backward(grad: Tensor, node: Node) -> list[Tensor]:
        ops.flops[width] += flops * (1 + len(node.inputs))
        count_sweeps(_BACKWARD_SWEEPS)
        with hold(ops.reserve(temporaries)):
            return ops.fresh(grad, node)

    ops.flops[width] += flops
    count_sweeps(_FORWARD_SWEEPS)
    with hold(ops.reserve(ops.scratch(logits))):
        return ops.new(tokens, SINGLE, ops.node((x, weight), backward, saved=(x, weight)))


def tiled(ops: Ops, x: Tensor, weight: Tensor) -> Tensor:
    """TRL's loss: one tile of logits at a time, recomputed in backward into fp32 gradient buffers."""
    shape = ops.recipe.shape
    tokens = ops.workload.tokens
    width = HALF if ops.autocast else x.width
    flops = 2 * tokens * weight.numel

    rows = min(tokens, _TILE_TOKENS)
    tile_bytes = rows * _TILE_VOCAB * width
    if x.width != width:  # each tile casts its own part of the two operands
        tile_bytes += rows * shape.hidden * width
    if weight.width != width:
        tile_bytes += min(_TILE_VOCAB, shape.vocab) * shape.hidden * width

    def backward(grad: Tensor, node: Node) -> list[Tensor]:
        ops.flops[width] += flops * (1 + len(node.inputs))
        buffers = [ops.new(numel, SINGLE) for _, numel, _ in node.inputs]
        with hold(ops.allocate(tile_bytes)):
            return [ops.cast(buffer, own) for buffer, (_, _, own) in zip(buffers, node.inputs, strict=True)]

    labelled = ops.new(x.numel, x.width, ops.node((x,), ops.with_temporaries(2 * x.numel * x.width)))
    ops.flops[width] += flops
    with hold(ops.allocate(tile_bytes)):
        return ops.new(tokens, SINGLE, ops.node((labelled, weight), backward, saved=(labelled,)))


def tiled_divergence(ops: Ops, x: Tensor, weight: Tensor) -> Tensor:
    """TRL's divergence from a teacher: an fp32 tile of each model's logits at a time, and again in backward."""
    shape = ops.recipe.shape
    tokens = x.numel // shape.hidden
    width = x.width  # it runs outside autocast
    both_heads = 2 * 2 * tokens * weight.numel
    rows = min(tokens, _TILE_TOKENS)
    columns = min(_TILE_VOCAB, shape.vocab)
    tiles = 2 * rows * _TILE_VOCAB * SINGLE
    cast_weight = columns * shape.hidden * width if weight.width != width else 0
    # A tile's gradient is narrowed for its products, and that copy lives until the next tile's is made.
    narrowed_gradient = rows * min(2 * _TILE_VOCAB, shape.vocab) * width if width != SINGLE else 0
    teachers_states = ops.new(x.numel, x.width)

    def backward(grad: Tensor, node: Node) -> list[Tensor]:
        ops.flops[width] += both_heads + both_heads // 2 * len(node.inputs)
        buffers = [ops.new(numel, SINGLE) for _, numel, _ in node.inputs]
        with hold(ops.allocate(tiles + narrowed_gradient)):
            ops.allocate(cast_weight)
            return [ops.cast(buffer, own) for buffer, (_, _, own) in zip(buffers, node.inputs, strict=True)]

    ops.flops[width] += 2 * both_heads  # once for the normalisers, and once for the divergence
    with hold(ops.allocate(tiles + cast_weight)):
        return ops.new(tokens, SINGLE, ops.node((x, weight), backward, saved=(x, teachers_states)))


def selective(ops: Ops, logits: Tensor) -> Tensor:
    """Each generated token's log-probability, taken row by row from the logits less their last position."""
    tokens = logits.numel // ops.recipe.shape.vocab
    one_row = logits.numel // ops.workload.batch * logits.width
    tempered = ops.scale(logits)  # a few releases divide in place, and need that much less
    # For fp32 logits `logsumexp` saves its input. For 16-bit ones `log_softmax` saves its output.
    saved = tempered if logits.width == SINGLE else ops.new(logits.numel, logits.width)

    def backward(grad: Tensor, node: Node) -> list[Tensor]:
        """The rows' gradients are stacked, beside the one that picking the tokens gives."""
        with hold(ops.allocate(logits.numel * logits.width + one_row)):
            return ops.fresh(grad, node)

    ops.allocate(ops.scratch(one_row))
    return ops.new(tokens, SINGLE, ops.node((tempered,), backward, saved=(saved,)))


def liger(ops: Ops, x: Tensor, weight: Tensor) -> Tensor:
    """Liger's loss: both gradients are made in forward, from chunks of logits about the size of `x`."""
    shape = ops.recipe.shape
    tokens = ops.workload.tokens
    width = HALF if ops.autocast else x.width
    gradients = [ops.new(tensor.numel, tensor.width) for tensor in (x, weight) if tensor.node]
    ops.flops[width] += 2 * tokens * weight.numel * (1 + len(gradients))

    chunks = -(-shape.vocab // shape.hidden)
    tokens_per_chunk = -(-tokens // chunks)
    rows = min(1 << (tokens_per_chunk - 1).bit_length(), tokens)  # rounded up to a power of two
    two_chunks_of_logits = 2 * rows * shape.vocab * width
    cast_weight = weight.numel * width if weight.width != width else 0
    # Each chunk's share of the weight's gradient, and then the fp32 copy of that.
    weight_gradient_share = weight.numel * (width + SINGLE) if weight.node else 0

    def backward(grad: Tensor, node: Node) -> list[Tensor]:
        return [gradients.pop(0) for _ in node.inputs]

    with hold(ops.allocate(two_chunks_of_logits + cast_weight + weight_gradient_share)):
        return ops.new(1, SINGLE, ops.node((x, weight), backward))


def divergence(ops: Ops, logits: Tensor) -> Tensor:
    """TRL's generalised Jensen-Shannon divergence between the student's and the teacher's logits."""
    teacher_logits = ops.new(logits.numel, logits.width)
    shifted = logits.numel - logits.numel // ops.workload.length
    student_tempered = ops.scale(ops.slice(logits, shifted))
    teacher_tempered = ops.gather(teacher_logits, shifted)
    student = ops.saving_output(student_tempered)  # log_softmax
    teacher = ops.scale(teacher_tempered)  # likewise, with no backward to save for

    both = ops.cat(ops.copy(student), ops.copy(teacher))
    ops.allocate(ops.scratch((both.numel + shifted) * both.width))  # logsumexp's shifted copy and maxima
    mixture = ops.new(shifted, both.width)
    mixture.node = ops.node((both,), ops.with_temporaries(both.numel * both.width), saved=(both, mixture))
    del both

    from_teacher = _kl_divergence(ops, teacher, mixture)
    from_student = _kl_divergence(ops, student, mixture)
    weighted = ops.add(ops.scale(from_teacher), ops.scale(from_student))
    return ops.mean(ops.scale(weighted), 1)


def _kl_divergence(ops: Ops, p: Tensor, q: Tensor) -> Tensor:
    """`exp(p) * (p - q)`, of log-probabilities."""
    return ops.mul(ops.saving_output(p), ops.add(p, q))
