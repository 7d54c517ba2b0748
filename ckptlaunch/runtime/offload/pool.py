"""Host buffers, reused from step to step because pinning memory is slow."""

import torch

from ckptlaunch.runtime.offload.link import Link


class HostPool:
    """Lends out host buffers, and never holds more than were once in use together.

    A buffer can be reused with no wait: only the link touches it, and the link runs its copies in order.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._free: dict[int, torch.Tensor] = {}
        self.nbytes = 0

    def take(self, nbytes: int) -> torch.Tensor:
        """Returns the smallest free buffer that is large enough, or else a new one."""
        # The garbage collector may give a buffer back at any moment, hence the snapshot.
        by_size = sorted((len(buffer), key) for key, buffer in self._free.copy().items())
        for size, key in by_size:
            if size >= nbytes:
                return self._free.pop(key)
        if by_size:
            # Replace an outgrown buffer, or each new sequence length would add a set of its own.
            size, key = by_size[0]
            del self._free[key]
            self.nbytes -= size
            self._link.trim_host()
        # torch's pinned allocator rounds up to a power of two anyway; this way the slack is usable.
        next_power_of_two = 1 << (nbytes - 1).bit_length()
        buffer = self._link.allocate_host(next_power_of_two)
        self.nbytes += len(buffer)
        return buffer

    def give_back(self, buffer: torch.Tensor) -> None:
        self._free[id(buffer)] = buffer
