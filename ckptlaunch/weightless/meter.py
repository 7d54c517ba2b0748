"""Count live tensors as `torch.cuda.max_memory_allocated` would, on fake tensors or on real CPU ones."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from ckptlaunch.common import patching

_BLOCK = 512  # CUDA's caching allocator rounds every request up to this
_SHARDING_PROPAGATOR = "torch.distributed.tensor._sharding_prop:ShardingPropagator"


def in_backward() -> bool:
    """Whether autograd is running a backward pass in this thread."""
    return torch._C._current_graph_task_id() >= 0


def sums_gradients(func: Any) -> bool:
    """Whether autograd is adding up two gradients. It does so in place, except under a dispatch mode."""
    return func is torch.ops.aten.add.Tensor and not torch.is_grad_enabled() and in_backward()


@dataclass
class Allocation:
    """One live storage, with its size as CUDA would round it."""

    size: int
    label: str


class Meter(TorchDispatchMode):
    """Inside `with meter.running():`, `live` and `peak` follow every storage that an operation returns."""

    def __init__(self, label: Callable[[Any, torch.Tensor], str] | None = None) -> None:
        """Starts at zero. Given `label(operation, tensor)`, it names each allocation and keeps `at_peak`."""
        super().__init__()
        self.live = 0
        self.peak = 0
        self.allocations: dict[int, Allocation] = {}
        self._at_peak: list[Allocation] = []
        self._label = label
        self._peak_is_now = False
        self._paused = False

    def reset_peak(self) -> None:
        self.peak = self.live
        self._peak_is_now = True

    @property
    def at_peak(self) -> list[Allocation]:
        """The allocations that were live at the peak."""
        self._note_peak()
        return self._at_peak

    def track(self, tensors: Iterable[Any], operation: Any = "existing") -> None:
        """Counts tensors that were made before the meter started, or behind its back."""
        for tensor in tensors:
            if isinstance(tensor, list | tuple):
                self.track(tensor, operation)
            elif isinstance(tensor, torch.Tensor):
                self._add(tensor._local_tensor if isinstance(tensor, DTensor) else tensor, operation)

    def _add(self, tensor: torch.Tensor, operation: Any) -> None:
        if tensor.device.type == "meta":
            return
        storage = tensor.untyped_storage()
        key = storage._cdata
        if key not in self.allocations:
            self.allocations[key] = Allocation(0, self._label(operation, tensor) if self._label else "")
            weakref.finalize(storage, self._release, key).atexit = False
        self._resize(key, storage.nbytes())

    def _resize(self, key: int, size: int) -> None:
        allocation = self.allocations[key]
        size = math.ceil(size / _BLOCK) * _BLOCK
        if size < allocation.size:
            self._note_peak()
        self.live += size - allocation.size
        allocation.size = size

    def _release(self, key: int) -> None:
        self._resize(key, 0)
        del self.allocations[key]

    def _check_peak(self) -> None:
        if self.live > self.peak:
            self.reset_peak()

    def _note_peak(self) -> None:
        """Copies the list of allocations if they stand at the peak. Waiting until memory falls saves many copies."""
        if self._peak_is_now and self._label:
            self._at_peak = [Allocation(a.size, a.label) for a in list(self.allocations.values()) if a.size]
        self._peak_is_now = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as operations on the local tensors
        result = func(*args, **(kwargs or {}))
        if not self._paused:
            self.track((result,), func)
            if not sums_gradients(func):
                self._check_peak()
        return result

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before = self._paused
        self._paused = True
        try:
            yield
        finally:
            self._paused = before

    @contextlib.contextmanager
    def running(self) -> Iterator["Meter"]:
        with (
            patching.around("torch:UntypedStorage.resize_")(self._counted_resize),
            patching.around(f"{_SHARDING_PROPAGATOR}._propagate_tensor_meta_non_cached")(self._uncounted),
            self,
        ):
            yield self

    def _counted_resize(self, resize: Any, storage: torch.UntypedStorage, size: int) -> Any:
        """Counts a change of size. FSDP frees and refills gathered weights this way, which no dispatch mode sees."""
        result = resize(storage, size)
        if storage._cdata in self.allocations:
            self._resize(storage._cdata, size)
            self._check_peak()
        return result

    def _uncounted(self, propagate: Any, *args: Any) -> Any:
        """Leaves out the whole-size fake tensors that DTensor makes to work out shapes."""
        with self.paused():
            return propagate(*args)
