"""Replay one traced unit on a tape: its glue by the measured levels, and its known parts by their own code.

The glue has no nodes of its own. A chain of empty tensors stands in for it, so that the tape runs its backward, and
recomputes it under checkpointing, at the right moments.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from ckptlaunch.estimate.replay.ops import Ops
from ckptlaunch.estimate.replay.tape import Node, Storage, Tensor
from ckptlaunch.estimate.replay.traced_parts import PARTS, PartCall
from ckptlaunch.models.trace_protocol import (
    UNIT_INPUT,
    Call,
    CallBackward,
    Curve,
    Event,
    Glue,
    GlueWork,
    Piece,
    Trace,
    Unit,
    parabola,
)
from ckptlaunch.spec.widths import HALF, SINGLE

Held = dict[int | None, Storage | None]  # by the number that the trace gives it


class Scale(NamedTuple):
    """A pass's batch and length, in units of the shortest traced one's."""

    batch: float
    length: float

    @classmethod
    def of(cls, trace: Trace, *, batch: int, length: int) -> "Scale":
        if trace["pools_batch"]:
            return cls(1, batch * length / (trace["batch"] * trace["length"]))
        return cls(batch / trace["batch"], length / trace["length"])

    def __call__(self, curve: Curve) -> int:
        """The constant is copies and gradients of weights. The rest grows with the batch."""
        constant, linear, square = parabola(curve)
        return round(constant + self.batch * self.length * (linear + square * self.length))

    def launches(self, curve: Curve) -> int:
        """A count of kernels, which a larger batch does not raise."""
        return self._replace(batch=1)(curve)


def _link(node: Node | None) -> Tensor:
    return Tensor(None, 1, HALF, node)


class TracedUnit:
    """Call it as the unit's forward. Checkpointing calls it a second time."""

    def __init__(self, ops: Ops, unit: Unit, scale: Scale) -> None:
        self._ops = ops
        self._unit = unit
        self._scale = scale
        self._last_glue: Any = next(step for step in reversed(unit["forward"]) if step["step"] == "glue")
        self._level = 0  # the glue's bytes on the tape
        self._never_saved = 0  # what the trace saved before any gradient flowed
        self._saved: Held = {}
        self._handed_on: Held = {}  # to later units, as shared keys and values are
        self._gradients: Held = {}
        self._chain = _link(None)

    def __call__(self, x: Tensor | None = None) -> Tensor:
        ops = self._ops
        self._count(self._unit["forward_work"])
        held: Held = {UNIT_INPUT: x.storage if x else None}
        self._chain = _link(ops.node((x,), self._end_backward) if x else None)
        if ops.recipe.full and self._chain.node is None:
            self._start_chain()
        try:
            self._run_forward(held)
        finally:  # a recomputation stops at its last saved tensor
            self._set_level(self._level_after(self._last_glue))
        output = self._unit["output"]
        storage = held.pop(output["id"], None)
        held.pop(UNIT_INPUT, None)
        self._handed_on = held
        node = ops.node((self._chain,), partial(self._take_gradient, self._unit["output_gradient"]))
        return Tensor(storage, self._scale(output["numel"]), output["width"], node)

    def _run_forward(self, held: Held) -> None:
        by_callers: list[Tensor | None] = []
        for step in self._unit["forward"]:
            if step["step"] == "call":
                self._call(step, held, by_callers)
            elif step["step"] == "glue":
                self._forward_glue(step)
            elif step["step"] == "save":
                if self._saves:
                    self._saved[step["id"]] = held.get(step["id"])
                self._mark_as_saving()
            else:
                self._apply(step, held)

    @property
    def _saves(self) -> bool:
        return self._ops.saves and self._chain.node is not None

    def _level_after(self, glue: Glue) -> int:
        if self._saves:
            return max(self._scale(glue["level"]) - self._never_saved, 0)
        return self._scale(glue["bare_level"])

    def _forward_glue(self, glue: Glue) -> None:
        if self._saves:
            self._reach(glue["peaks"], less=self._never_saved)
        else:
            self._reach(glue["bare_peaks"], less=0)
        self._set_level(self._level_after(glue))
        if self._ops.grad_enabled and self._chain.node is None:
            self._never_saved = self._scale(glue["level"]) - self._level
        if glue["saves"]:
            self._mark_as_saving()

    def _reach(self, peaks: list[Curve], *, less: int) -> None:
        if peaks:
            self._ops.reach(max(self._scale(peak) for peak in peaks) - less - self._level)

    def _set_level(self, level: int) -> None:
        self._ops.live += level - self._level
        self._level = level
        self._ops.reach(0)

    def _apply(self, event: Event, held: Held) -> None:
        what = event["step"]
        if what == "make":
            held[event["id"]] = self._ops.allocate(self._scale(event["size"]))
        elif what == "drop":
            held.pop(event["id"], None)
        elif what == "release":
            self._saved.pop(event["id"], None)
        else:
            self._ops.gradients += self._scale(event["size"])

    def _count(self, work: GlueWork) -> None:
        ops, scale = self._ops, self._scale
        ops.flops[HALF] += scale(work["half_flops"])
        ops.flops[SINGLE] += scale(work["single_flops"])
        ops.attention_flops[HALF if ops.autocast else ops.widths.weights] += scale(work["attention_flops"])
        ops.written += scale(work["written"])
        ops.kernels += scale.launches(work["kernels"])

    def _start_chain(self) -> None:
        """Gradients begin to flow, though the unit's input needs none."""
        self._chain = _link(self._ops.leaf(self._end_backward))

    def _extend_chain(self, backward: Callable[[], None], *, saves: bool = False) -> None:
        def run(grad: Tensor, node: Node) -> list[Tensor]:
            backward()
            return [grad]

        self._chain = _link(self._ops.node((self._chain,), run, saved=(self._chain,) if saves else ()))

    def _mark_as_saving(self) -> None:
        self._extend_chain(lambda: None, saves=True)

    def _call(self, call: Call, held: Held, by_callers: list[Tensor | None]) -> None:
        ops = self._ops
        backward = call["backward"]
        was_flowing = self._chain.node is not None
        # Backward runs the nodes in reverse, so the one that ends it must be made before the part's.
        start = None if was_flowing else ops.leaf(self._end_backward)
        gradient_ids = backward["input_gradients"] if backward else [None] * len(call["inputs"])
        inputs = [
            self._input(piece, held, gradient_id if was_flowing else None)
            for piece, gradient_id in zip(call["inputs"], gradient_ids, strict=True)
        ]
        grad_enabled = ops.grad_enabled
        ops.grad_enabled = grad_enabled and backward is not None
        part = call["part"]
        output = PARTS[part["kind"]](
            ops, PartCall(part, inputs, self._scale(call["output"]["numel"]), by_callers)
        )
        ops.grad_enabled = grad_enabled
        held[call["output"]["id"]] = output.storage
        if output.node is not None and not was_flowing:
            self._chain = _link(start)
        if backward is not None:
            without_storage = Tensor(None, output.numel, output.width, output.node)
            self._extend_chain(partial(self._run_backward_to, backward, without_storage))

    def _input(self, piece: Piece, held: Held, gradient_id: int | None) -> Tensor:
        node = None if gradient_id is None else self._ops.leaf(partial(self._take_gradient, gradient_id))
        storage = held.get(piece["id"])
        return Tensor(storage, self._scale(piece["numel"]), piece["width"], node)

    def _take_gradient(self, gradient_id: int | None, grad: Tensor, node: Node) -> list[Tensor]:
        self._gradients[gradient_id] = grad.storage
        return [_link(None)] * len(node.inputs)

    def _run_backward_to(self, backward: CallBackward, output: Tensor) -> None:
        """Runs the glue that follows a call, and hands the call the gradient of its output."""
        self._run_backward(backward["before"])
        if output.node is not None:
            take = self._gradients.pop if backward["is_last_use"] else self._gradients.get
            output.node.grad = Tensor(take(backward["gradient"], None), output.numel, output.width)

    def _run_backward(self, steps: Iterable[Glue | Event]) -> None:
        for step in steps:
            if step["step"] == "glue":
                self._reach(step["peaks"], less=self._never_saved)
                self._set_level(max(self._scale(step["level"]) - self._never_saved, 0))
            else:
                self._apply(step, self._gradients)

    def _end_backward(self, grad: Tensor, node: Node) -> list[Tensor]:
        self._count(self._unit["backward_work"])
        if node.inputs or self._ops.recipe.full:
            self._run_backward(self._unit["backward_end"])
        storage = self._gradients.get(self._unit["input_gradient"])
        for held in (self._gradients, self._saved, self._handed_on):
            held.clear()
        self._set_level(0)
        return [Tensor(storage, numel, width) for _, numel, width in node.inputs]
