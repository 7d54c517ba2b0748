"""One checkpoint: the inputs of one call of one block, wherever they are at the moment."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from ckptlaunch.runtime.offload.link import Link
from ckptlaunch.runtime.offload.pool import HostPool
from ckptlaunch.runtime.offload.region import Region, Watched, checksum, is_movable


class OffloadError(RuntimeError):
    """A checkpoint cannot be given back as it was saved, so its gradients would be wrong."""


class Departure:
    """A copy to the host. It keeps the originals alive until `finish`, even if their stash is dropped."""

    def __init__(self, link: Link, regions: list[Region], slots: list[torch.Tensor]) -> None:
        self._link = link
        self._regions = regions
        copies = [(slot, region.device_bytes()) for slot, region in zip(slots, regions, strict=True)]
        # The kernels that write these tensors may not have run yet.
        link.wait_for_compute()
        self._event: Any = link.copy(copies)

    def finish(self) -> None:
        # Once released, the memory goes to the next kernel that asks for it.
        self._link.wait_for_copy(self._event)
        for region in self._regions:
            region.release()


class Arrival:
    """A copy back to the device. It must be finished even if nobody wants it any more."""

    def __init__(self, link: Link, slots: list[torch.Tensor], device: torch.device) -> None:
        self._link = link
        self._data = [torch.empty_like(slot, device=device) for slot in slots]
        # Kernels still queued may be using the memory that was just allocated.
        link.wait_for_compute()
        self._event: Any = link.copy(list(zip(self._data, slots, strict=True)))

    def finish(self) -> list[torch.Tensor]:
        self._link.wait_for_copy(self._event)
        return self._data


class Stash:
    """Keeps a block's inputs for as long as the autograd graph can recompute it. Then its buffer is free again."""

    def __init__(self, block_name: str, tensors: Sequence[torch.Tensor], *, verify: bool) -> None:
        self.block_name = block_name
        self._verify = verify
        devices = [tensor.device for tensor in tensors if tensor.device.type != "cpu"]
        self.device = devices[0] if devices else torch.device("cpu")
        self.previous: weakref.ref[Stash] | None = None

        self._staying: dict[int, Watched] = {}
        by_storage: dict[torch.UntypedStorage, dict[int, torch.Tensor]] = {}
        for position, tensor in enumerate(tensors):
            if tensor.device == self.device and is_movable(tensor):
                by_storage.setdefault(tensor.untyped_storage(), {})[position] = tensor
            else:
                self._staying[position] = Watched(tensor)
        self.regions = [Region(group) for group in by_storage.values()]

        self._slots: dict[Region, torch.Tensor] = {}
        self._checksums: dict[Region, torch.Tensor] = {}

    @property
    def host_bytes(self) -> int:
        return sum(region.nbytes for region in self._slots)

    @property
    def regions_sent(self) -> int:
        return len(self._slots)

    @property
    def needs_fetching(self) -> bool:
        return not all(region.on_device for region in self._slots)

    def send(self, link: Link, pool: HostPool) -> Departure | None:
        """Start copying what is worth moving into one host buffer."""
        regions = [region for region in self.regions if region.worth_moving]
        if not regions:
            return None
        sizes = [region.nbytes for region in regions]
        buffer = pool.take(sum(sizes))
        weakref.finalize(self, pool.give_back, buffer)
        slots = list(buffer[: sum(sizes)].split(sizes))
        self._slots = dict(zip(regions, slots, strict=True))
        if self._verify:
            self._checksums = {region: checksum(region.device_bytes()) for region in regions}
        return Departure(link, regions, slots)

    def fetch(self, link: Link) -> Arrival:
        return Arrival(link, list(self._slots.values()), self.device)

    def tensors(self, arrival: Arrival | None) -> list[torch.Tensor]:
        """The block's inputs, in their order."""
        fetched = dict(zip(self._slots, arrival.finish(), strict=True)) if arrival else {}
        self._check(fetched)
        tensors = {position: watched.tensor for position, watched in self._staying.items()}
        for region in self.regions:
            tensors |= region.tensors(fetched[region] if region in fetched else region.device_bytes())
        return [tensors[position] for position in sorted(tensors)]

    def _check(self, fetched: dict[Region, torch.Tensor]) -> None:
        """Raises OffloadError unless the inputs are as they were saved."""
        inputs: list[Region | Watched] = [*self.regions, *self._staying.values()]
        if any(saved.modified for saved in inputs):
            raise OffloadError(
                f"An input of {self.block_name} was modified in place, so the block cannot be recomputed. "
                "Write `x = x + y` for `x += y`, or pass a clone."
            )
        for region, data in fetched.items():
            if self._verify and not torch.equal(checksum(data), self._checksums[region]):
                raise OffloadError(
                    f"An input of {self.block_name} came back from host memory with another checksum, so "
                    "its gradients would be wrong. Pass overlap=False, or turn activation offload off."
                )
