"""A stand-in for a GPU's clock, copy engine and memory counter, for the offload benchmark on a CPU."""

import ctypes
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ckptlaunch.runtime.offload.link import Copies

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From glibc's malloc.h.


def keep_freed_memory() -> None:
    """Make malloc cache as the GPU's allocator does, or a method pays in page faults for what it frees."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_MMAP_MAX, 0)


class SimulatedLink:
    """A link of set bandwidth on a simulated clock.

    The clock is this thread's real CPU time, plus each moment that compute has to wait for the link. The
    bytes really are copied, but off the clock, as a copy engine would do it.
    """

    def __init__(self, bytes_per_second: float) -> None:
        self.bytes_per_second = bytes_per_second
        self.stalled_seconds = 0.0
        self.host_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._off_clock_seconds = 0.0
        self._busy_until = 0.0

    def now(self) -> float:
        return time.thread_time() - self._off_clock_seconds + self.stalled_seconds

    @contextmanager
    def _off_clock(self) -> Iterator[None]:
        start = time.thread_time()
        yield
        self._off_clock_seconds += time.thread_time() - start

    def allocate_host(self, nbytes: int) -> torch.Tensor:
        buffer = torch.empty(nbytes, dtype=torch.uint8)
        self.host_storages.add(buffer.untyped_storage())
        return buffer

    def trim_host(self) -> None:
        pass

    def copy(self, copies: Copies) -> float:
        with self._off_clock():
            for destination, source in copies:
                destination.copy_(source)
                self._busy_until += source.nbytes / self.bytes_per_second
        return self._busy_until

    def wait_for_compute(self) -> None:
        self._busy_until = max(self._busy_until, self.now())

    def wait_for_copy(self, event: float) -> None:
        self.stalled_seconds += max(0.0, event - self.now())

    def save_on_host(self) -> torch.autograd.graph.saved_tensors_hooks:
        """What `save_on_cpu` does on a GPU, over this link. On CPU tensors the real one copies nothing."""

        def blocking_copy(destination: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
            self.wait_for_compute()
            self.wait_for_copy(self.copy([(destination, source)]))
            return destination

        def pack(tensor: torch.Tensor) -> torch.Tensor:
            slot = self.allocate_host(tensor.nbytes).view(tensor.dtype).view(tensor.shape)
            return blocking_copy(slot, tensor.detach())

        return torch.autograd.graph.saved_tensors_hooks(
            pack, lambda slot: blocking_copy(torch.empty_like(slot), slot)
        )


class PeakMemory(TorchDispatchMode):
    """The most bytes alive at once in the given tensors and in operators' results, less host buffers."""

    def __init__(self, link: SimulatedLink, resident: list[torch.Tensor]) -> None:
        super().__init__()
        self.peak_bytes = 0
        self._link = link
        self._live = weakref.WeakSet(tensor.untyped_storage() for tensor in resident)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # A host buffer is known as one only after it has been made, so bare allocations count at first use.
        if func is not torch.ops.aten.empty.memory_format:
            outputs = result if isinstance(result, tuple | list) else [result]
            self._live.update(item.untyped_storage() for item in outputs if isinstance(item, torch.Tensor))
            on_device = (storage for storage in self._live if storage not in self._link.host_storages)
            self.peak_bytes = max(self.peak_bytes, sum(storage.nbytes() for storage in on_device))
        return result
