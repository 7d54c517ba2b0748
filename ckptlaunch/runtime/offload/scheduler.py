"""When each checkpoint leaves the device and when it comes back.

While block i runs forward, the device holds its input and that of block i-1, both on their way out.
While it runs backward, the device holds its input and that of block i-1, on its way in.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ckptlaunch.runtime.offload.link import Link
from ckptlaunch.runtime.offload.pool import HostPool
from ckptlaunch.runtime.offload.region import Region
from ckptlaunch.runtime.offload.stash import Arrival, Departure, Stash

LinkFactory = Callable[[torch.device], Link]


class _Prefetched(NamedTuple):
    stash: "weakref.ref[Stash]"
    arrival: Arrival


class Scheduler:
    """Times the copies for the blocks of one `checkpoint_blocks` call. It holds stashes weakly: the graph owns them."""

    def __init__(self, make_link: LinkFactory, overlap: bool, keep_last: bool, verify: bool) -> None:
        self._settings = (make_link, overlap, keep_last, verify)
        self._make_link = make_link
        self._overlap = overlap
        self._keep_last = keep_last
        self._verify = verify
        self.offloaded_bytes = 0

        self._links_and_pools: dict[torch.device, tuple[Link, HostPool]] = {}
        self._first_user: weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.ref[Region]]
        self._first_user = weakref.WeakKeyDictionary()
        self._latest: weakref.ref[Stash] | None = None
        self._latest_is_unsent = False
        self._regions_sent_before: dict[str, int] = {}
        self._departures: deque[Departure] = deque()
        self._prefetched: _Prefetched | None = None
        # Backward runs on one thread for each device.
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copied or pickled model gets streams and buffers of its own.
        return Scheduler, self._settings

    @property
    def pool_bytes(self) -> int:
        return sum(pool.nbytes for _, pool in self._links_and_pools.values())

    def before_forward(self, block_name: str, tensors: Sequence[torch.Tensor], *, last: bool) -> Stash:
        """Stashes a block's inputs, and starts sending those that can go."""
        stash = Stash(block_name, tensors, verify=self._verify)
        with self._lock:
            self._drop_prefetched()
            self._mark_shared(stash)
            if self._latest_is_unsent and (previous := _alive(self._latest)):
                self._send(previous)
            self._finish_departures(leave=1)

            send_now = not self._keep_last if last else self._moves_one_tensor(stash)
            if send_now:
                self._send(stash)
            stash.previous = self._latest
            self._latest = weakref.ref(stash)
            self._latest_is_unsent = not send_now
        return stash

    def after_last_forward(self) -> None:
        """Finishes the copies, since no block follows to do so and the loss needs the memory."""
        with self._lock:
            self._finish_departures(leave=0)

    def before_recompute(self, stash: Stash) -> list[torch.Tensor]:
        """Returns a block's inputs, and starts fetching those of the block before it."""
        with self._lock:
            # A checksum makes the host wait for the device, so only the first step pays for it.
            self._verify = False
            if _alive(self._latest) is stash:
                self._latest_is_unsent = False
            self._finish_departures(leave=0)
            tensors = stash.tensors(self._claim(stash))
            previous = _alive(stash.previous)
            if self._overlap and previous and previous.needs_fetching:
                self._prefetched = _Prefetched(weakref.ref(previous), self._fetch(previous))
            return tensors

    def _mark_shared(self, stash: Stash) -> None:
        """Marks the regions whose storage an earlier block was given too, such as a mask."""
        for region in stash.regions:
            storage = region.device_bytes().untyped_storage()
            earlier = self._first_user.get(storage)
            if earlier and (first := earlier()):
                first.shared = region.shared = True
            else:
                self._first_user[storage] = weakref.ref(region)

    def _moves_one_tensor(self, stash: Stash) -> bool:
        """Whether only one tensor is to move. It is then the hidden state, and can leave at once.

        Otherwise the stash waits for the next block, whose arguments show which tensors are shared.
        """
        if self._regions_sent_before.get(stash.block_name) == 1:
            return len([region for region in stash.regions if region.worth_moving]) == 1
        return len([region for region in stash.regions if not region.shared]) == 1

    def _link_and_pool(self, device: torch.device) -> tuple[Link, HostPool]:
        if device not in self._links_and_pools:
            link = self._make_link(device)
            self._links_and_pools[device] = link, HostPool(link)
        return self._links_and_pools[device]

    def _send(self, stash: Stash) -> None:
        if departure := stash.send(*self._link_and_pool(stash.device)):
            self.offloaded_bytes += stash.host_bytes
            self._regions_sent_before[stash.block_name] = stash.regions_sent
            self._departures.append(departure)
        if not self._overlap:
            self._finish_departures(leave=0)

    def _finish_departures(self, *, leave: int) -> None:
        while len(self._departures) > leave:
            self._departures.popleft().finish()

    def _fetch(self, stash: Stash) -> Arrival:
        link, _ = self._link_and_pool(stash.device)
        return stash.fetch(link)

    def _claim(self, stash: Stash) -> Arrival | None:
        """Returns the prefetched copy if it is this stash's, and else starts one."""
        if self._prefetched and self._prefetched.stash() is stash:
            arrival = self._prefetched.arrival
            self._prefetched = None
            return arrival
        self._drop_prefetched()
        return self._fetch(stash) if stash.needs_fetching else None

    def _drop_prefetched(self) -> None:
        if self._prefetched:
            self._prefetched.arrival.finish()
            self._prefetched = None


def _alive(reference: "weakref.ref[Stash] | None") -> Stash | None:
    return reference() if reference else None
