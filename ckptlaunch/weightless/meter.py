"""Count live tensors as `torch.cuda.max_memory_allocated` would, on fake tensors or on real CPU ones.

Patches private names. Tested on torch 2.13.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.utils._python_dispatch import TorchDispatchMode

_BLOCK = 512  # CUDA's caching allocator rounds every request up to this


@dataclass
class Allocation:
    size: int
    label: str


class Meter(TorchDispatchMode):
    """Inside `with meter.running():`, `live` and `peak` follow every storage that an operation returns."""

    def __init__(self, label: Callable[[Any, torch.Tensor], str] | None = None) -> None:
        """`label(operation, tensor)` names each allocation, and makes the meter keep `at_peak`."""
        super().__init__()
        self.live = self.peak = 0
        self.allocations: dict[int, Allocation] = {}
        self._at_peak: list[Allocation] = []
        self._label = label
        self._peak_is_now = self._paused = False

    def reset_peak(self) -> None:
        self.peak, self._peak_is_now = self.live, True

    @property
    def at_peak(self) -> list[Allocation]:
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
        allocation, size = self.allocations[key], -(-size // _BLOCK) * _BLOCK
        if size < allocation.size:
            self._note_peak()
        self.live += size - allocation.size
        allocation.size = size

    def _release(self, key: int) -> None:
        self._resize(key, 0)
        del self.allocations[key]

    def _check_peak(self) -> None:
        if self.live > self.peak:
            self.peak, self._peak_is_now = self.live, True

    def _note_peak(self) -> None:
        """The list is copied only when memory first falls from a peak."""
        if self._peak_is_now and self._label:
            self._at_peak = [Allocation(a.size, a.label) for a in list(self.allocations.values()) if a.size]
        self._peak_is_now = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as operations on the local tensors
        result = func(*args, **(kwargs or {}))
        if not self._paused:
            self.track((result,), func)
            # Autograd sums gradients in place, except under a dispatch mode. An operand is about to go.
            if (
                func is not torch.ops.aten.add.Tensor
                or torch.is_grad_enabled()
                or torch._C._current_graph_task_id() < 0
            ):
                self._check_peak()
        return result

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    @contextlib.contextmanager
    def running(self) -> Iterator["Meter"]:
        resize, propagate = torch.UntypedStorage.resize_, ShardingPropagator._propagate_tensor_meta_non_cached

        def counted_resize(storage: torch.UntypedStorage, size: int) -> Any:
            """FSDP frees and refills gathered weights this way, which no dispatch mode sees."""
            result = resize(storage, size)
            if storage._cdata in self.allocations:
                self._resize(storage._cdata, size)
                self._check_peak()
            return result

        def uncounted_propagation(*args: Any) -> Any:
            """DTensor makes whole-size fake tensors to work out shapes."""
            with self.paused():
                return propagate(*args)

        with (
            mock.patch.object(torch.UntypedStorage, "resize_", counted_resize),
            mock.patch.object(ShardingPropagator, "_propagate_tensor_meta_non_cached", uncounted_propagation),
            self,
        ):
            yield self
