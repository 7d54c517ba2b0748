"""`torch.cuda` and `torch.accelerator`, for the cards that the environment names."""

import contextlib
import types

import torch

from . import cards
from .places import HOST, pinned_pool, placing, resolve, this_thread, usage_of_card
from .randomness import generator_of_card
from .streams import Event, Stream

_REAL_DEVICE = torch.device
_MIB = 2**20
_AMPERE = (8, 0)


def _nothing(*_, **__):
    pass


def _index(device=None):
    return resolve("cuda" if device is None else device).index


def _is_available():
    return cards.visible_count() > 0


def _set_device(device):
    if _index(device) >= cards.visible_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    this_thread.card = _index(device)


class _OnDevice(contextlib.AbstractContextManager):
    def __init__(self, device):
        is_a_card = device not in (None, -1) and resolve(device).type == "cuda"
        self.idx = _index(device) if is_a_card else -1

    def __enter__(self):
        self._before = this_thread.card
        if self.idx >= 0:
            _set_device(self.idx)

    def __exit__(self, *_):
        this_thread.card = self._before


class _LikeDevice(type):
    def __instancecheck__(cls, instance):
        return isinstance(instance, _REAL_DEVICE)


class _DeviceOrNumber(metaclass=_LikeDevice):
    """Takes the place of `torch.device`, which asks C++ what kind of device a bare number means."""

    def __new__(cls, *args, **kwargs):
        is_number = len(args) == 1 and type(args[0]) is int and not kwargs
        return _REAL_DEVICE("cuda", args[0]) if is_number else _REAL_DEVICE(*args, **kwargs)


def _properties(device=None):
    card = cards.card()
    major, minor = card.capability
    return types.SimpleNamespace(
        name=card.name,
        major=major,
        minor=minor,
        total_memory=card.usable_mib * _MIB,
        multi_processor_count=card.multiprocessors,
        memory_clock_rate=card.memory_clock_khz,
        memory_bus_width=card.memory_bus_bits,
    )


def _allocated(device=None):
    return usage_of_card[_index(device)].current


def _peak(device=None):
    return usage_of_card[_index(device)].peak


def _reset_peak(device=None):
    usage_of_card[_index(device)].peak = _allocated(device)


def _memory_stats(device=None):
    stats = {"num_alloc_retries": 0, "num_ooms": 0}
    for kind in ("allocated", "active", "reserved"):
        stats[f"{kind}_bytes.all.current"] = _allocated(device)
        stats[f"{kind}_bytes.all.peak"] = _peak(device)
    return stats


def _free_and_total(device=None):
    total = _properties().total_memory
    return total - _allocated(device), total


def _host_memory_stats():
    """Adds `requested_bytes` to torch's keys: the part of the pinned memory that the stand-in really holds."""
    return {
        "allocated_bytes.current": pinned_pool.locked.current,
        "allocated_bytes.peak": pinned_pool.locked.peak,
        "requested_bytes.current": pinned_pool.requested.current,
        "requested_bytes.peak": pinned_pool.requested.peak,
    }


def _get_rng_state(device="cuda"):
    with placing(HOST):
        return generator_of_card[_index(device)].get_state()


def _manual_seed_all(seed):
    for index in range(cards.visible_count()):
        generator_of_card[index].manual_seed(int(seed))


_IN_BOTH = {
    "is_available": _is_available,
    "device_count": cards.visible_count,
    "synchronize": _nothing,
    "current_stream": Stream,
    "set_stream": _nothing,
    "empty_cache": _nothing,
    "memory_allocated": _allocated,
    "memory_reserved": _allocated,
    "max_memory_allocated": _peak,
    "max_memory_reserved": _peak,
    "reset_peak_memory_stats": _reset_peak,
    "memory_stats": _memory_stats,
}
_IN_CUDA = {
    "init": _nothing,
    "_lazy_init": _nothing,
    "_lazy_call": lambda call, **_: call(),
    "_initialized": True,
    "is_initialized": _is_available,
    "current_device": _index,
    "set_device": _set_device,
    "device": _OnDevice,
    "device_of": lambda tensor: _OnDevice(tensor.device),
    "get_device_properties": _properties,
    "get_device_name": lambda device=None: cards.card().name,
    "get_device_capability": lambda device=None: cards.card().capability,
    "is_bf16_supported": lambda including_emulation=True: (
        including_emulation or cards.card().capability >= _AMPERE
    ),
    "can_device_access_peer": lambda device, peer: True,
    "Stream": Stream,
    "Event": Event,
    "stream": lambda stream: contextlib.nullcontext(),
    "default_stream": Stream,
    "is_current_stream_capturing": lambda: False,
    "mem_get_info": _free_and_total,
    "reset_max_memory_allocated": _reset_peak,
    "host_memory_stats": _host_memory_stats,
    "get_rng_state": _get_rng_state,
    "get_rng_state_all": lambda: [_get_rng_state(index) for index in range(cards.visible_count())],
    "set_rng_state": lambda state, device="cuda": generator_of_card[_index(device)].set_state(state),
    "set_rng_state_all": lambda states: [torch.cuda.set_rng_state(s, i) for i, s in enumerate(states)],
    "manual_seed": lambda seed: generator_of_card[_index()].manual_seed(int(seed)),
    "manual_seed_all": _manual_seed_all,
    "initial_seed": lambda: generator_of_card[_index()].initial_seed(),
}
_IN_ACCELERATOR = {
    "current_accelerator": lambda check_available=False: torch.device("cuda") if _is_available() else None,
    "current_device_index": _index,
    "set_device_index": _set_device,
    "device_index": _OnDevice,
    "get_memory_info": _free_and_total,
    "empty_host_cache": pinned_pool.empty_cache,
}


def install():
    for module in (torch.cuda, torch.cuda.memory, torch.cuda.random):
        for name, value in (_IN_BOTH | _IN_CUDA).items():
            if hasattr(module, name):
                setattr(module, name, value)
    for name, value in (_IN_BOTH | _IN_ACCELERATOR).items():
        if hasattr(torch.accelerator, name):
            setattr(torch.accelerator, name, value)
    _DeviceOrNumber.__module__, _DeviceOrNumber.__qualname__ = "torch", "device"  # as pickles name it
    torch.device = _DeviceOrNumber
    torch.Stream, torch.Event = Stream, Event
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = _nothing
    torch._C._get_accelerator = lambda check=False: torch.device("cuda") if _is_available() else HOST
    torch._C._cuda_getCurrentRawStream = lambda index: (
        Stream.cuda_stream
    )  # bitsandbytes looks it up on import
    torch._C._host_emptyCache = pinned_pool.empty_cache
