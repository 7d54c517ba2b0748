"""Where each storage pretends to be, and how many bytes each place holds."""

import collections
import contextlib
import threading

import torch

HOST = torch.device("cpu")
# What C++ makes "like" another tensor arrives as a plain CPU tensor. It joins the first card that it is used with.
UNDECIDED = "undecided"
_BLOCK = 512  # torch's CUDA allocator rounds each request up to this


class Usage:
    def __init__(self):
        self.current = 0
        self.peak = 0

    def add(self, nbytes):
        self.current += nbytes
        self.peak = max(self.peak, self.current)


class _PinnedPool:
    """torch's allocator of pinned memory: it rounds up to a power of two, and keeps what is freed."""

    def __init__(self):
        self.locked = Usage()
        self.requested = Usage()
        self._free = collections.Counter()

    def take(self, nbytes):
        size = _next_power_of_two(nbytes)
        self.requested.add(nbytes)
        if self._free[size]:
            self._free[size] -= 1
        else:
            self.locked.add(size)

    def give_back(self, nbytes):
        self.requested.add(-nbytes)
        self._free[_next_power_of_two(nbytes)] += 1

    def empty_cache(self):
        self.locked.add(-sum(size * count for size, count in self._free.items()))
        self._free.clear()


def _next_power_of_two(nbytes):
    return 1 << (nbytes - 1).bit_length() if nbytes else 0


usage_of_card = collections.defaultdict(Usage)
pinned_pool = _PinnedPool()


class _OnCard:
    """The mark of a storage, which counts its bytes for as long as it lives."""

    def __init__(self, device, nbytes):
        self.place = device
        self._usage = usage_of_card[device.index]
        self._nbytes = 0
        self.resize(nbytes)

    def resize(self, nbytes):
        rounded = nbytes + -nbytes % _BLOCK
        self._usage.add(rounded - self._nbytes)
        self._nbytes = rounded

    def __del__(self):
        self.resize(0)


class _Pinned:
    place = HOST

    def __init__(self, nbytes):
        self._pool = pinned_pool
        self._nbytes = nbytes
        self._pool.take(nbytes)

    def resize(self, nbytes):
        if nbytes != self._nbytes:
            self._pool.take(nbytes)
            self._pool.give_back(self._nbytes)
            self._nbytes = nbytes

    def __del__(self):
        self._pool.give_back(self._nbytes)


class _Unplaced:
    place = UNDECIDED

    def resize(self, nbytes):
        pass


class _Thread(threading.local):
    card = 0
    destination = None  # where the call in progress puts what it makes


this_thread = _Thread()


def resolve(device):
    """A device in any of the forms that torch takes. "cuda" is this thread's current card."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda":
        return device if device.index is not None else torch.device("cuda", this_thread.card)
    return HOST if device.type == "cpu" else device


def is_card(place):
    return place is not UNDECIDED and place.type == "cuda"


@contextlib.contextmanager
def placing(destination):
    before, this_thread.destination = this_thread.destination, destination
    try:
        yield
    finally:
        this_thread.destination = before


real_device = torch._C.TensorBase.device.__get__


def storage_of(tensor):
    """The storage that holds a tensor's values, or None if it is meta, fake or sparse."""
    while hasattr(tensor, "__tensor_flatten__"):  # a DTensor, or the result of a functional collective
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    with torch._C.DisableTorchFunction():
        if (
            real_device(tensor).type != "cpu"
            or tensor.layout != torch.strided
            or hasattr(tensor, "fake_mode")
        ):
            return None
        return tensor.untyped_storage()


def place_of(storage):
    mark = getattr(storage, "mark", None)
    return mark.place if mark else HOST


def put(storage, place):
    if place is UNDECIDED:
        storage.mark = _Unplaced()
    elif is_card(place):
        storage.mark = None  # so that the old mark is not counted beside the new one
        storage.mark = _OnCard(place, storage.nbytes())
    elif not is_pinned(storage):
        storage.mark = None


def pin(storage):
    storage.mark = _Pinned(storage.nbytes())


def is_pinned(storage):
    return isinstance(getattr(storage, "mark", None), _Pinned)


def recount(storage):
    if mark := getattr(storage, "mark", None):
        mark.resize(storage.nbytes())
