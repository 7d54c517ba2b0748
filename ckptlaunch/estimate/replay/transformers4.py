"""Code that only transformers 4 ran. `run` refuses that release, but many of the measured runs used it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from ckptlaunch.estimate.replay.losses import negative_log_likelihood
from ckptlaunch.estimate.replay.mlp import mlp
from ckptlaunch.estimate.replay.ops import Ops
from ckptlaunch.estimate.replay.tape import Node, Tensor
from ckptlaunch.models.block_parts import Experts
from ckptlaunch.spec.widths import SINGLE

_MEASURED_AT_EACH_END = 2


def looped_experts(ops: Ops, x: Tensor, shares: Tensor, experts: Experts) -> Tensor:
    """Runs each expert as an ordinary MLP, and adds it into one output."""
    rows = max(shares.numel // experts.total, 1)
    expert = experts.separate
    output = ops.new(x.numel, x.width)
    for turn in _turns(ops, experts.total):
        with turn:
            selected = ops.gather(x, rows * experts.hidden)
            weighted = ops.mul(mlp(ops, selected, expert), ops.gather(shares, rows))
            weighted = ops.cast(weighted, x.width)
            output.node = ops.node((output, weighted), ops.fresh, saved=(weighted,))
    return output


def _turns(ops: Ops, total: int) -> list[AbstractContextManager[None]]:
    """The turns of a loop. Each adds the same bytes, so the peak is near an end, and one turn stands for the middle.

    What that turn hands on is counted many times over, so its two neighbours are no measure of the peak either.
    """
    ends: list[AbstractContextManager[None]] = [nullcontext()] * _MEASURED_AT_EACH_END
    middle = total - 2 * (len(ends) + 1)
    if middle < 2:
        return [nullcontext()] * total
    return [*ends, _Unmeasured(ops, 1), _Unmeasured(ops, middle), _Unmeasured(ops, 1), *ends]


class _Unmeasured:
    """Operations that count `copies` times, in forward and in backward, and that leave the peaks as they were."""

    def __init__(self, ops: Ops, copies: int) -> None:
        self.ops = ops
        self.copies = copies

    def __enter__(self) -> None:
        self._call_in_backward(self._finish)
        self._start()

    def __exit__(self, *exception: object) -> None:
        self._finish()
        self._call_in_backward(self._start)

    def _start(self) -> None:
        ops = self.ops
        ops.copies = self.copies
        self.peaks = (ops.peak, ops.peak_with_gradients)
        self.counts = (ops.kernels, ops.gradients, dict(ops.flops))

    def _finish(self) -> None:
        ops = self.ops
        ops.copies = 1
        ops.peak, ops.peak_with_gradients = self.peaks
        kernels, gradients, flops = self.counts
        ops.kernels = kernels + self.copies * (ops.kernels - kernels)
        ops.gradients = gradients + self.copies * (ops.gradients - gradients)
        for width, before in flops.items():
            ops.flops[width] = before + self.copies * (ops.flops[width] - before)

    def _call_in_backward(self, call: Callable[[], None]) -> None:
        def backward(grad: Tensor, node: Node) -> list[Tensor]:
            call()
            return []

        if marker := self.ops.leaf(backward):
            marker.grad = Tensor(None, 0, 0)


def shifted_cross_entropy(ops: Ops, logits: Tensor) -> Tensor:
    """Drops each sequence's last logits, which takes a copy if there are several sequences."""
    workload = ops.workload
    if workload.loss != "shifted_without_upcast":
        logits = ops.cast(logits, SINGLE)
    shifted = ops.slice(logits, logits.numel - logits.numel // workload.length)
    if workload.batch > 1:
        shifted = ops.copy(shifted)
    return negative_log_likelihood(ops, shifted)
