"""The memory and work of one unit alone, and how a replay gives them for a known family."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from operator import mul
from typing import NamedTuple

from ckptlaunch.estimate.folding import fold_of
from ckptlaunch.estimate.replay.block import decoder_block, embeddings
from ckptlaunch.estimate.replay.head import final_norm, head
from ckptlaunch.estimate.replay.ops import Ops
from ckptlaunch.estimate.replay.tape import Tensor
from ckptlaunch.estimate.workload import Workload
from ckptlaunch.models.block_parts import Block
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.spec.widths import HALF, SINGLE


class Work(NamedTuple):
    half_flops: float = 0
    single_flops: float = 0
    half_attention_flops: float = 0
    single_attention_flops: float = 0
    bytes_written: float = 0
    kernels: float = 0
    half_grouped_flops: float = 0  # the experts' grouped products; fp32 ones are among `single_flops`
    weight_bytes_read: float = 0  # where the weights outweigh the rows, as for an expert or in decoding
    bytes_sent: float = 0  # by ring attention


class Profile(NamedTuple):
    """A unit's own bytes. Its input counts as its own, and its output as the next unit's."""

    forward_peak: int
    kept: int  # from its forward until its backward
    cached: int  # on top of that, until the model's forward ends: autocast's weight copies
    backward_peak: int  # where each weight gradient is taken away as it is made
    backward_peak_with_gradients: int  # where they all stay until the unit's backward ends
    left: int  # after its backward, until the model's backward ends
    work: Work


def of_each_block(shape: ModelShape, checkpointed: int, profile_of: Callable[..., Profile]) -> list[Profile]:
    """The profile in each slot of blocks. `profile_of(layer, is_checkpointed=...)` is asked once for like ones."""
    known: dict[tuple[int, bool], Profile] = {}
    profiles = []
    for unit in fold_of(shape, checkpointed).units[1:-1]:
        is_checkpointed = unit <= checkpointed
        key = (shape.order_of_kinds[unit - 1], is_checkpointed)
        if key not in known:
            known[key] = profile_of(unit - 1, is_checkpointed=is_checkpointed)
        profiles.append(known[key])
    return profiles


def total_work(profiles: Iterable[Profile], counts: Sequence[int]) -> Work:
    by_field = zip(*[profile.work for profile in profiles], strict=True)
    return Work(*(sum(map(mul, figures, counts)) for figures in by_field))


@lru_cache(maxsize=256)
def embedding_profile(workload: Workload, *, training: bool) -> Profile:
    ops = Ops(workload._replace(compiled=False), training=training)
    return replayed_profile(ops, lambda: embeddings(ops))


@lru_cache(maxsize=1024)
def block_profile(
    workload: Workload, block: Block, *, checkpointed: bool, input_needs_grad: bool, training: bool
) -> Profile:
    ops = Ops(workload, training=training)
    return block_profile_of(
        ops,
        lambda x: decoder_block(ops, x, block),
        checkpointed=checkpointed,
        input_needs_grad=input_needs_grad,
    )


def block_profile_of(
    ops: Ops,
    forward: Callable[[Tensor], Tensor],
    *,
    checkpointed: bool,
    input_needs_grad: bool,
    x_numel: int | None = None,
    x_width: int | None = None,
) -> Profile:
    """The profile of any code as a block. Its input is the pass's hidden states, unless another size is given."""

    def new_input(*, needs_grad: bool = input_needs_grad) -> Tensor:
        return _hidden_states(ops, needs_grad=needs_grad, numel=x_numel, width=x_width)

    if not checkpointed:
        return replayed_profile(ops, lambda: forward(new_input()))
    if ops.workload.reentrant:
        return _reentrant_profile(ops, forward, held={"input": new_input(needs_grad=True)})
    return replayed_profile(ops, lambda: ops.checkpoint(forward, new_input()))


def _reentrant_profile(ops: Ops, forward: Callable[[Tensor], Tensor], *, held: dict[str, Tensor]) -> Profile:
    """Reentrant checkpointing runs a block without a graph, and whole again in backward.

    `held` has the input, and keeps what is put in it until the block's backward ends.
    """

    def run_again() -> None:
        ops.grad_enabled = True
        held["gradient"] = ops.new(held["input"].numel, held["input"].width)
        held["output"] = forward(held["input"].alias())
        ops.until_forward_ends.clear()
        assert held["output"].node is not None
        held["output"].node.grad = held["gradient"]

    ops.grad_enabled = False
    profile = replayed_profile(ops, lambda: forward(held["input"].alias()), start_backward=run_again)
    held.clear()
    return profile._replace(left=ops.live)


@lru_cache(maxsize=256)
def head_profile(workload: Workload, *, training: bool) -> Profile:
    ops = Ops(workload._replace(compiled=False), training=training)  # only the blocks are compiled

    def forward() -> Tensor:
        output = head(ops, final_norm(ops, _hidden_states(ops, needs_grad=True)))
        if output.logits and workload.keep_logits:
            ops.until_backward_ends.append(output.logits.storage)
        return output.loss

    return replayed_profile(ops, forward)


def _hidden_states(
    ops: Ops, *, needs_grad: bool, numel: int | None = None, width: int | None = None
) -> Tensor:
    node = ops.leaf(lambda grad, node: []) if needs_grad else None
    return ops.new(
        numel or ops.workload.tokens * ops.recipe.shape.hidden, width or ops.recipe.stream_width, node
    )


def replayed_profile(
    ops: Ops, forward: Callable[[], Tensor], start_backward: Callable[[], None] | None = None
) -> Profile:
    """Runs a unit's forward and backward. By default backward starts from a new gradient of the output."""
    output = forward()
    output.storage = None  # it is the next unit's from here on
    forward_peak = ops.peak
    kept_and_cached = ops.live
    ops.until_forward_ends.clear()
    kept = ops.peak = ops.peak_with_gradients = ops.live

    if start_backward:
        start_backward()
    elif output.node:
        output.node.grad = ops.new(output.numel, output.width)
    ops.backward()
    return Profile(
        forward_peak=forward_peak,
        kept=kept,
        cached=kept_and_cached - kept,
        # Compiled code hands over all its weights' gradients at once, when it ends.
        backward_peak=ops.peak_with_gradients if ops.workload.compiled else ops.peak,
        backward_peak_with_gradients=ops.peak_with_gradients,
        left=ops.live,
        work=Work(
            half_flops=ops.flops[HALF],
            single_flops=ops.flops[SINGLE] + ops.grouped_flops[SINGLE],
            half_attention_flops=ops.attention_flops[HALF],
            single_attention_flops=ops.attention_flops[SINGLE],
            bytes_written=ops.written,
            kernels=ops.kernels,
            half_grouped_flops=ops.grouped_flops[HALF],
            weight_bytes_read=ops.weight_bytes_read,
            bytes_sent=ops.sent,
        ),
    )
