"""Log what one unit allocates, frees and saves for backward, and where it calls a known part."""

import contextlib
import itertools
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from ckptlaunch.weightless.hollow import hollow_like, is_hollow, is_view
from ckptlaunch.weightless.meter import sums_gradients


class Seen(NamedTuple):
    """A tensor as a known part saw it. `id` numbers its storage, if the unit owns that."""

    id: int | None
    numel: int
    width: int
    needs_grad: bool


class Entry(NamedTuple):
    """A line of a log. `what` is make, drop, save, release, gradient or call."""

    what: str
    id: int  # of a storage, or of a call
    size: int = 0
    site: object = None  # tells the operations of a unit apart; None for a tensor that sets no peak


@dataclass
class LoggedCall:
    part: dict[str, Any]
    inputs: list[Seen]
    output: Seen
    gradient: int | None = None
    input_gradients: list[int | None] = field(default_factory=list)


@dataclass
class Pass:
    entries: list[Entry] = field(default_factory=list)
    work: Counter[str] = field(default_factory=Counter)
    operations: set[str] = field(default_factory=set)


@dataclass
class Log:
    """One unit at one length."""

    input: Seen | None = None
    output: Seen | None = None
    output_gradient: int | None = None
    input_gradient: int | None = None
    calls: list[LoggedCall] = field(default_factory=list)
    forward: Pass = field(default_factory=Pass)
    backward: Pass = field(default_factory=Pass)


class LongLogError(Exception):
    """A unit's forward has passed the recorder's `most_entries`."""


class Recorder(TorchDispatchMode):
    """Records one unit at a time, from `start` to `finish`."""

    def __init__(self) -> None:
        super().__init__()
        self.log = Log()
        self.most_entries: int | None = None
        self._pass: Pass | None = None
        self._ids: dict[int, int] = {}  # of the unit's live storages, by their address
        self._next_id = itertools.count()
        self._leaves: list[torch.Tensor] = []  # where the unit's backward ends, beside its weights

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self, torch.autograd.graph.saved_tensors_hooks(self._save, lambda saved: saved):
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._pass = self._pass, None
        try:
            yield
        finally:
            self._pass = before

    def start(self, like: torch.Tensor | None = None) -> Any:
        """Begins a unit, and gives it an input of its own that is shaped like this one."""
        self.log = Log()
        self._ids = {}
        self._next_id = itertools.count()
        self._pass = self.log.forward
        with self.paused():
            # Any known part may get an adapter, so each takes this, and its output always needs a gradient.
            self._leaves = [torch.zeros((), requires_grad=True)]
        first_id = next(self._next_id)
        if like is None:
            return None
        with self.paused():
            self._leaves.append(hollow_like(like).requires_grad_())
            x = _Entrance.apply(self, self._leaves[-1])
        self._hold(x, first_id, end="drop")
        self.log.input = self.see(x)
        return x

    def finish(self, output: torch.Tensor, others: Sequence[torch.Tensor], weights: list[Any]) -> Log:
        """Ends the unit's forward and runs its backward. `others` are further outputs."""
        log = self.log
        log.output = self.see(output)
        self._pass = log.backward
        if output.requires_grad:
            with self.paused():
                total = _Exit.apply(self, output, *(other for other in others if other.requires_grad))
            self._run_backward(total, [weight for weight in weights if weight.requires_grad])
        self._pass = None
        return log

    def _run_backward(self, total: torch.Tensor, weights: list[Any]) -> None:
        hooks = [weight.register_post_accumulate_grad_hook(self._take_gradient) for weight in weights]
        with torch.autocast("cpu", enabled=False):
            total.backward(inputs=[*weights, *self._leaves])
        for hook in hooks:
            hook.remove()

    def _take_gradient(self, weight: torch.Tensor) -> None:
        weight.grad = None
        self.note(Entry("gradient", 0, weight.nbytes))

    def note(self, entry: Entry) -> None:
        if self._pass is not None:
            self._pass.entries.append(entry)

    def count(self, name: str, amount: int) -> None:
        if self._pass is not None:
            self._pass.work[name] += amount

    def see(self, tensor: torch.Tensor) -> Seen:
        storage_id = self._ids.get(tensor.untyped_storage()._cdata)
        return Seen(storage_id, tensor.numel(), tensor.element_size(), tensor.requires_grad)

    def adopt(self, tensor: torch.Tensor) -> int:
        """Numbers a tensor that was made outside the glue."""
        storage_id = next(self._next_id)
        self._hold(tensor, storage_id, end="drop")
        return storage_id

    def _hold(self, tensor: torch.Tensor, storage_id: int, *, end: str) -> None:
        storage = tensor.untyped_storage()
        self._ids[storage._cdata] = storage_id
        weakref.finalize(storage, self._let_go, self.log, storage._cdata, end).atexit = False

    def _let_go(self, log: Log, address: int, end: str) -> None:
        if log is self.log:
            self.note(Entry(end, self._ids.pop(address)))

    def _save(self, tensor: torch.Tensor) -> torch.Tensor:
        """Gives autograd a double, so that its hold on a storage and the code's own end separately."""
        storage_id = self.see(tensor).id
        with self.paused():
            if storage_id is None:
                return tensor.detach()
            double = hollow_like(tensor) if is_hollow(tensor) else tensor.detach().clone()
        self._hold(double, storage_id, end="release")
        self.note(Entry("save", storage_id))
        return double

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.most_entries and len(self.log.forward.entries) > self.most_entries:
            raise LongLogError
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if self._pass is not None and not is_view(func):
            self._pass.operations.add(func.overloadpacket.__name__)
            self._count_flops(func, args, kwargs, result)
            for tensor in result if isinstance(result, list | tuple) else (result,):
                if isinstance(tensor, torch.Tensor):
                    self._note_result(func, tensor)
        return result

    def _count_flops(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        if formula := flop_registry.get(func.overloadpacket):
            name = "single_flops" if args[0].dtype == torch.float32 else "half_flops"
            self.count(name, formula(*args, **kwargs, out_val=result))

    def _note_result(self, func: Any, tensor: torch.Tensor) -> None:
        self.count("kernels", 1)
        self.count("written", tensor.numel() * tensor.element_size())
        if not func._schema.is_mutable and self.see(tensor).id is None:
            node = torch._C._current_autograd_node()
            site = None if sums_gradients(func) else (func, node and node.name(), tensor.ndim, tensor.dtype)
            self.note(Entry("make", self.adopt(tensor), tensor.untyped_storage().nbytes(), site))

    def call(self, part: dict[str, Any], inputs: Sequence[Any], shape: Sequence[int], dtype: Any) -> Any:
        """Stands in for a known part. It saves nothing and takes no memory but its results."""
        if self._pass is None:
            return hollow_like(torch.empty(shape, dtype=dtype, device="meta"))
        seen = [self.see(tensor) for tensor in inputs]
        index = len(self.log.calls)
        with self.paused():
            output = _KnownPart.apply(self, index, shape, dtype, self._leaves[0], *inputs)
        self.adopt(output)
        self.log.calls.append(LoggedCall(part, seen, self.see(output)))
        self.note(Entry("call", index))
        return output


def _forms(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Tensors with the same shapes that keep no storage alive."""
    with torch._C._DisableTorchDispatch():
        return [torch.empty_like(tensor, device="meta") for tensor in tensors]


class _KnownPart(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, recorder: Recorder, index: int, shape: Any, dtype: Any, _: Any, *inputs: Any
    ) -> Any:
        ctx.recorder, ctx.index = recorder, index
        ctx.forms = _forms(inputs)
        return hollow_like(torch.empty(shape, dtype=dtype, device="meta"))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        recorder = ctx.recorder
        needed = ctx.needs_input_grad[-len(ctx.forms) :]
        grads = [hollow_like(form) if needs else None for form, needs in zip(ctx.forms, needed, strict=True)]
        call = recorder.log.calls[ctx.index]
        call.gradient = recorder.see(grad).id
        call.input_gradients = [None if each is None else recorder.adopt(each) for each in grads]
        recorder.note(Entry("call", ctx.index))
        return None, None, None, None, None, *grads


class _Entrance(torch.autograd.Function):
    """Makes a unit's input, and notes which tensor comes back as its gradient."""

    @staticmethod
    def forward(ctx: Any, recorder: Recorder, leaf: torch.Tensor) -> Any:
        ctx.recorder = recorder
        return hollow_like(leaf)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        ctx.recorder.log.input_gradient = ctx.recorder.see(grad).id
        ctx.kept = grad  # it goes on to the unit before
        return None, None


class _Exit(torch.autograd.Function):
    """Starts backward with gradients that only autograd holds, as a later unit's would be."""

    @staticmethod
    def forward(ctx: Any, recorder: Recorder, *outputs: torch.Tensor) -> Any:
        ctx.recorder = recorder
        ctx.forms = _forms(outputs)
        return torch.zeros(())

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> Any:
        first, *others = ctx.forms
        gradient = hollow_like(first)
        ctx.recorder.log.output_gradient = ctx.recorder.adopt(gradient)
        return None, gradient, *map(hollow_like, others)
