"""Code that runs on one piece of the tokens at a time, each piece under a checkpoint of its own.

One piece is replayed, on a tape of its own. It stands for the last to run forward and for the last to run
backward, which are the fullest: by then the other pieces' outputs, or their gradients, are all waiting.
"""

from collections.abc import Callable

from ckptlaunch.estimate.replay.ops import Ops
from ckptlaunch.estimate.replay.tape import Node, Storage, Tensor, hold


class _PieceOps(Ops):
    """A piece's tape. It knows the tensors at which autograd sums the weights' gradients over the pieces."""

    def __init__(self, whole: Ops) -> None:
        super().__init__(
            whole.workload._replace(compiled=False), training=whole.training
        )  # it runs outside the graph
        self.grad_enabled = whole.grad_enabled
        self.shared: list[Tensor] = []

    def weight(self, numel: int, width: int, *, trained: bool) -> Tensor:
        weight = super().weight(numel, width, trained=trained)
        if weight.node:
            self.shared.append(weight)
        return weight

    def autocast_down(self, x: Tensor) -> Tensor:
        copy = super().autocast_down(x)
        if x in self.shared:  # autocast gives every piece the same copy
            self.shared[self.shared.index(x)] = Tensor(None, copy.numel, copy.width, copy.node)
        return copy


def in_pieces(ops: Ops, x: Tensor, run: Callable[[Ops, Tensor], Tensor], *, pieces: int) -> Tensor:
    """`cat([checkpoint(run, piece) for piece in split(x)])`."""
    tokens = ops.workload.tokens
    rows = -(-tokens // pieces)
    piece = _PieceOps(ops)
    piece_input = Tensor(piece.reserve(0), x.numel // tokens * rows, x.width)  # a view of `x`
    piece_input.node = piece.leaf(_discard) if x.node else None
    last = piece.checkpoint(lambda each: run(piece, each), piece_input)
    last.storage = None
    output_numel = last.numel // rows * tokens
    other_outputs = (output_numel - last.numel) * last.width

    ops.reach(other_outputs + piece.peak)
    ops.take_work_of(piece, times=pieces)
    ops.until_forward_ends.append(ops.reserve(_size_of(piece.until_forward_ends)))
    ops.until_backward_ends.append(ops.reserve(pieces * _size_of(piece.until_backward_ends)))
    piece.until_forward_ends.clear()
    piece.until_backward_ends.clear()

    # Backward must not refer to `x`, which only its node may keep alive.
    input_numel, input_width = x.numel if x.node else 0, x.width
    other_gradients = max(input_numel - piece_input.numel, 0) * input_width

    def backward(grad: Tensor, node: Node) -> list[Tensor]:
        assert last.node is not None
        piece.peak = piece.peak_with_gradients = 0
        for summed in piece.shared:
            assert summed.node is not None
            summed.node.grad = Tensor(piece.reserve(summed.numel * summed.width), summed.numel, summed.width)
        last.node.grad = Tensor(None, last.numel, last.width)
        piece.backward()

        ops.reach(other_gradients + piece.peak, with_gradients=other_gradients + piece.peak_with_gradients)
        ops.take_work_of(piece, times=pieces)
        ops.gradients += piece.gradients
        ops.until_backward_ends.append(ops.reserve(_size_of(piece.until_backward_ends)))
        return [Tensor(ops.reserve(input_numel * input_width), input_numel, input_width)]

    split = Tensor(None, input_numel, input_width, ops.node((x,), ops.fresh) or ops.leaf(_discard))
    node = ops.node((split,), backward, saved=(x,)) if last.node else None
    with hold(ops.reserve(output_numel * last.width)):  # the pieces' outputs, until they are joined
        return ops.new(output_numel, last.width, node)


def _discard(grad: Tensor, node: Node) -> list[Tensor]:
    return []


def _size_of(held: list[Storage | None]) -> int:
    return sum(storage.size for storage in held if storage)
