"""Code that runs on one piece of the tokens at a time, each piece under a checkpoint of its own.

One piece is replayed, on a tape of its own. It stands for the last to run forward and for the last to run
backward, which are the fullest: by then the other pieces' outputs, or their gradients, are all waiting.
"""

from collections.abc import Callable

from ckptlaunch.estimate.replay.ops import Ops
from ckptlaunch.estimate.replay.tape import Node, Storage, Tensor, hold
from ckptlaunch.spec.widths import SINGLE

Run = Callable[[Ops, Tensor], Tensor]


class _PieceOps(Ops):
    """A piece's tape. It knows the tensors at which autograd sums the weights' gradients over the pieces."""

    def __init__(self, whole: Ops) -> None:
        # A piece runs outside the compiled graph.
        super().__init__(whole.workload._replace(compiled=False), training=whole.training)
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


class _Piece:
    """One piece's forward, which runs at once, and its backward. It holds no tensor of the whole pass."""

    def __init__(self, whole: Ops, like: Tensor, run: Run, *, rows: int, copied: bool) -> None:
        ops = self.ops = _PieceOps(whole)
        self.copied = copied
        view = Tensor(ops.reserve(0), like.numel // whole.workload.tokens * rows, like.width)
        view.node = ops.leaf(_discard) if like.node else None
        self.gradient_bytes = view.numel * view.width if like.node else 0
        self.output = ops.checkpoint(lambda each: run(ops, ops.copy(each) if copied else each), view)
        self.output.storage = None

    def run_backward(self, *, is_first: bool) -> None:
        """Unless it is the first to run, the weights' gradients are added to sums that are there already."""
        ops, output = self.ops, self.output
        assert output.node is not None
        ops.peak = ops.peak_with_gradients = 0
        for weight in [] if is_first else ops.shared:
            assert weight.node is not None
            weight.node.grad = Tensor(ops.reserve(weight.numel * weight.width), weight.numel, weight.width)
        made_contiguous = output.numel * output.width if self.copied else 0
        output.node.grad = Tensor(ops.reserve(made_contiguous), output.numel, output.width)
        ops.backward()

    def reach_peaks(self, whole: Ops, *, beside: int) -> None:
        whole.reach(beside + self.ops.peak, with_gradients=beside + self.ops.peak_with_gradients)


def in_pieces(ops: Ops, x: Tensor, run: Run, *, pieces: int, copied: bool = False) -> Tensor:
    """`cat([checkpoint(run, piece) for piece in split(x)])`. With `copied`, each piece is first made contiguous."""
    tokens = ops.workload.tokens
    rows = -(-tokens // pieces)
    last = _Piece(ops, x, run, rows=rows, copied=copied)
    output_numel, output_width = last.output.numel // rows * tokens, last.output.width

    ops.reach((output_numel - last.output.numel) * output_width + last.ops.peak)
    ops.take_work_of(last.ops, times=pieces)
    ops.until_forward_ends.append(ops.reserve(_taken_from(last.ops.until_forward_ends)))
    ops.until_backward_ends.append(ops.reserve(pieces * _taken_from(last.ops.until_backward_ends)))

    # A block's checkpoint releases `x` once the last piece has its own copy. The piece before may then be fuller.
    works_on_a_copy = copied or (ops.autocast and x.width == SINGLE)
    releases_input = works_on_a_copy and ops.grad_enabled and not ops.saves
    first = _Piece(ops, x, run, rows=rows, copied=copied) if releases_input and pieces == 2 else None
    # Backward must not refer to `x`, which only its node may keep.
    input_numel, input_width = x.numel, x.width

    def backward(grad: Tensor, node: Node) -> list[Tensor]:
        last.run_backward(is_first=False)
        if first:
            first.ops.until_forward_ends.clear()
            first.run_backward(is_first=True)
        if releases_input:
            (first or last).reach_peaks(ops, beside=(pieces - 2) * last.gradient_bytes)
            node.saved = ()
        last.reach_peaks(ops, beside=(pieces - 1) * last.gradient_bytes)
        ops.take_work_of(last.ops, times=pieces)
        ops.gradients += last.ops.gradients
        ops.until_backward_ends.append(ops.reserve(_taken_from(last.ops.until_backward_ends)))
        return [Tensor(ops.reserve(pieces * last.gradient_bytes), input_numel, input_width)]

    split = Tensor(None, input_numel, input_width, ops.node((x,), ops.fresh) or ops.leaf(_discard))
    node = ops.node((split,), backward, saved=(x,)) if last.output.node else None
    with hold(ops.reserve(output_numel * output_width)):  # the pieces' outputs, until they are joined
        return ops.new(output_numel, output_width, node)


def _discard(grad: Tensor, node: Node) -> list[Tensor]:
    return []


def _taken_from(held: list[Storage | None]) -> int:
    """Releases what a piece's tape holds beyond its turn, and gives its size."""
    size = sum(storage.size for storage in held if storage)
    held.clear()
    return size
