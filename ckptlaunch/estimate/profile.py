"""The memory and work of one unit, alone: replayed for a known family, traced for any other."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from ckptlaunch.estimate.replay.block import decoder_block, embeddings
from ckptlaunch.estimate.replay.head import final_norm, head
from ckptlaunch.estimate.replay.ops import Ops
from ckptlaunch.estimate.replay.tape import Tensor
from ckptlaunch.estimate.workload import Workload
from ckptlaunch.models.shape import Block, Decoder


class Work(NamedTuple):
    half_flops: float = 0
    single_flops: float = 0
    half_attention_flops: float = 0
    single_attention_flops: float = 0
    bytes_written: float = 0
    kernels: float = 0


class Profile(NamedTuple):
    """Bytes. A unit's input counts as its own, and its output as the next unit's."""

    forward_peak: int
    kept: int  # from its forward until its backward
    cached: int  # on top of that, until the model's forward ends: autocast's weight copies
    backward_peak: int  # where each weight gradient is taken away as it is made
    backward_peak_with_gradients: int
    left: int  # after its backward, until the model's backward ends
    work: Work


def hidden_bytes(workload: Workload) -> int:
    return workload.tokens * workload.recipe.shape.hidden * workload.recipe.stream_width


def _decoder(workload: Workload) -> Decoder:
    assert workload.recipe.shape.decoder is not None
    return workload.recipe.shape.decoder


def _input(ops: Ops, needs_grad: bool) -> Tensor:
    numel = ops.workload.tokens * ops.recipe.shape.hidden
    return ops.new(numel, ops.recipe.stream_width, ops.leaf(lambda grad, node: []) if needs_grad else None)


def _start(workload: Workload, training: bool) -> Ops:
    ops = Ops(workload, grad_enabled=training)
    ops.is_training = training
    return ops


def _finish(ops: Ops, outputs: list[Tensor], before_backward: Callable[[], None] | None = None) -> Profile:
    """Ends the forward pass, whose only remaining reference is `outputs`, and runs backward."""
    node, numel, width = outputs[0].node, outputs[0].numel, outputs[0].width
    outputs.clear()
    forward_peak, with_cache = ops.peak, ops.live
    ops.until_forward_ends.clear()
    kept = ops.peak = ops.peak_with_gradients = ops.live
    if before_backward:
        before_backward()
    elif node:
        node.grad = ops.new(numel, width)
    ops.backward()
    work = Work(
        ops.flops[2], ops.flops[4], ops.attention_flops[2], ops.attention_flops[4], ops.written, ops.kernels
    )
    return Profile(forward_peak, kept, with_cache - kept, ops.peak, ops.peak_with_gradients, ops.live, work)


@lru_cache(maxsize=1024)
def block_profile(
    workload: Workload, block: Block, checkpointed: bool, needs_grad: bool = True, training: bool = True
) -> Profile:
    ops, decoder = _start(workload, training), _decoder(workload)

    def forward(x: Tensor) -> Tensor:
        return decoder_block(ops, x, block, decoder)

    if not checkpointed:
        return _finish(ops, [forward(_input(ops, needs_grad))])
    if not workload.reentrant:
        return _finish(ops, [ops.checkpoint(forward, _input(ops, needs_grad))])

    # The reentrant kind runs without a graph, then runs whole again and holds its input, output and gradient.
    held = [_input(ops, True)]

    def run_again() -> None:
        ops.grad_enabled = True
        held.append(ops.new(held[0].numel, held[0].width))
        held.append(forward(held[0]))
        ops.until_forward_ends.clear()
        assert held[2].node is not None
        held[2].node.grad = held[1]

    ops.grad_enabled = False
    profile = _finish(ops, [forward(held[0])], run_again)
    held.clear()
    return profile._replace(left=ops.live)


@lru_cache(maxsize=256)
def embedding_profile(workload: Workload, training: bool = True) -> Profile:
    ops = _start(workload, training)
    return _finish(ops, [embeddings(ops, _decoder(workload))])


@lru_cache(maxsize=256)
def head_profile(workload: Workload, training: bool = True) -> Profile:
    ops = _start(workload, training)

    def forward() -> Tensor:
        loss, logits = head(ops, final_norm(ops, _input(ops, True)), _decoder(workload))
        if logits and workload.keep_logits:
            ops.held.append(logits.storage)
        return loss

    return _finish(ops, [forward()])
