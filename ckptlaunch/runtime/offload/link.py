"""The one interface to streams, events and pinned memory, so that tests can stand in for a GPU."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch

Copies = Sequence[tuple[torch.Tensor, torch.Tensor]]
"""(destination, source) pairs of flat byte tensors."""


class Link(Protocol):
    """A queue of copies between one device and the host, which runs in order beside the compute."""

    def allocate_host(self, nbytes: int) -> torch.Tensor:
        """A flat byte buffer that this link can copy to and from."""

    def trim_host(self) -> None:
        """Hand the host buffers that have been dropped back to the system."""

    def copy(self, copies: Copies) -> Any:
        """Queue the copies and return an event for their end. It keeps no device memory alive."""

    def wait_for_compute(self) -> None:
        """Hold later copies until the compute queued so far has run."""

    def wait_for_copy(self, event: Any) -> None:
        """Hold later compute until the event."""


class BlockingLink:
    """Copies in line with the compute, so there is nothing to wait for."""

    def __init__(self, device: torch.device) -> None:
        self._pinned = device.type == "cuda"

    def allocate_host(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=self._pinned)

    def trim_host(self) -> None:
        # torch caches freed pinned memory by size, so outgrown buffers would stay locked for good.
        # The call that releases them has a public name only in recent versions.
        public = getattr(torch.accelerator, "empty_host_cache", None)
        empty_cache = public or getattr(torch._C, "_host_emptyCache", None)
        if self._pinned and empty_cache is not None:
            empty_cache()

    def copy(self, copies: Copies) -> Any:
        for destination, source in copies:
            destination.copy_(source, non_blocking=self._pinned)

    def wait_for_compute(self) -> None:
        pass

    def wait_for_copy(self, event: Any) -> None:
        pass


class CudaLink(BlockingLink):
    """Copies on a side stream. Both waits are between streams: the host never blocks."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._device = device
        self._stream = torch.cuda.Stream(device)

    def copy(self, copies: Copies) -> Any:
        with torch.cuda.stream(self._stream):
            super().copy(copies)
        return self._stream.record_event()

    def wait_for_compute(self) -> None:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))

    def wait_for_copy(self, event: Any) -> None:
        torch.cuda.current_stream(self._device).wait_event(event)


def overlapping_link(device: torch.device) -> Link:
    """A side stream where the device has one."""
    return CudaLink(device) if device.type == "cuda" else BlockingLink(device)
