"""A link that does the worst that a GPU is allowed to do, so that a missing wait gives a wrong gradient.

A copy runs only when something waits for it. It moves poison if its device memory was released by then,
or if that memory was handed out after the compute that the link last waited for.
"""

import sys
import weakref
from collections import deque
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode

POISON = 0x3F  # About 0.75 as a float of any width: wrong, yet nothing that a NaN check would find.


class AllocationClock(TorchDispatchMode):
    """Notes which operator first produced each storage, standing in for the compute stream's queue."""

    def __init__(self):
        super().__init__()
        self.now = 0
        self.born = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.now += 1
        for output in result if isinstance(result, tuple | list) else [result]:
            if isinstance(output, torch.Tensor) and output.layout == torch.strided:
                self.born.setdefault(output.untyped_storage(), self.now)
        return result


class WeakBytes:
    """A pointer, as a copy engine holds one: it does not keep the memory from being released."""

    def __init__(self, data):
        self._storage = weakref.ref(data.untyped_storage())
        self._place = data.storage_offset(), (len(data),), (1,)

    def get(self):
        storage = self._storage()
        return None if storage is None else torch.empty(0, dtype=torch.uint8).set_(storage, *self._place)


class AdversarialLink:
    def __init__(self, clock, ignored_wait=None):
        """`ignored_wait` is the (file, line) of a wait that is to act as if it had been deleted."""
        self._clock = clock
        self._ignored_wait = ignored_wait
        self._host = weakref.WeakSet()
        self._queue = deque()
        self._queued = 0
        self._compute_seen = 0
        self.stray_writes = 0

    def allocate_host(self, nbytes):
        buffer = torch.full((nbytes,), POISON, dtype=torch.uint8)
        self._host.add(buffer.untyped_storage())
        return buffer

    def trim_host(self):
        pass

    def copy(self, copies):
        for destination, source in copies:
            if destination.untyped_storage() in self._host:
                self._enqueue(partial(self._to_host, destination, WeakBytes(source), self._races(source)))
            else:
                destination.fill_(POISON)
                races = self._races(destination)
                self._enqueue(partial(self._to_device, WeakBytes(destination), source, races))
        return self._queued

    def poison_released(self, buffer):
        """What the buffer's next user will do to it, in the link's order."""
        self._enqueue(partial(buffer.fill_, POISON))

    def wait_for_compute(self):
        if not self._is_ignored():
            self._compute_seen = self._clock.now

    def wait_for_copy(self, event):
        if not self._is_ignored():
            while self._queued - len(self._queue) < event:
                self._queue.popleft()()

    def _is_ignored(self):
        caller = sys._getframe(2)
        return (caller.f_code.co_filename, caller.f_lineno) == self._ignored_wait

    def _enqueue(self, work):
        self._queue.append(work)
        self._queued += 1

    def _races(self, data):
        return self._clock.born.get(data.untyped_storage(), 0) > self._compute_seen

    def _to_host(self, slot, pointer, races):
        source = pointer.get()
        if source is None or races:
            slot.fill_(POISON)
        else:
            slot.copy_(source)

    def _to_device(self, pointer, slot, races):
        destination = pointer.get()
        if destination is None:
            self.stray_writes += 1
        elif not races:
            destination.copy_(slot)
