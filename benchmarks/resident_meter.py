"""The peak host memory of a node's ranks, by phase, as Linux reports it.

Anonymous and shared pages count, and a shared page counts once. Pages that are mapped from a file do not, since
the kernel drops them when it is short of memory.
"""

import contextlib
import ctypes
import fcntl
import importlib
import os
import re
import sys
import time
from pathlib import Path

import numpy as np
import psutil

PHASES = ("load", "training", "save")
_PHASE, _OWN, _SHARED, _PEAKS = range(4)  # the columns of a rank's row; a peak for each phase follows
_M_MMAP_THRESHOLD = -3
_SMALLEST_MAPPED = 16 * 1024
_POLL_SECONDS = 0.002
_IMPORTED_ON_THE_WAY = ("bitsandbytes", "peft", "deepspeed")


def _resident(status: bytes) -> tuple[int, int]:
    """A process's anonymous and shared bytes, from its status in /proc."""
    found = re.findall(rb"Rss(?:Anon|Shmem):\s*(\d+)", status) or (0, 0)  # one that has ended has neither
    return int(found[0]) * 1024, int(found[1]) * 1024


class Board:
    """A table in a file, which the ranks write and the benchmark reads."""

    def __init__(self, folder: Path, ranks: int, *, new: bool = False) -> None:
        shape = (ranks, _PEAKS + len(PHASES))
        self.rows = np.memmap(folder / "board", dtype=np.int64, mode="w+" if new else "r+", shape=shape)

    def enter(self, phase: str) -> None:
        self.rows[:, _PHASE] = PHASES.index(phase)

    def note(self, rank: int, total: int) -> None:
        row = self.rows[rank]
        column = _PEAKS + row[_PHASE]
        row[column] = max(row[column], total)

    def peaks(self) -> dict[str, int]:
        return dict(zip(PHASES, self.rows[:, _PEAKS:].max(axis=0).tolist(), strict=True))


def watch_processes(board: Board, command: psutil.Popen) -> None:
    """Notes all that a command and its descendants hold, from outside, until it ends."""
    while command.poll() is None:
        processes = [command, *command.children(recursive=True)]
        for _ in range(100):
            anonymous, shared = zip(*map(_resident_in, processes), strict=True)
            board.note(0, sum(anonymous) + max(shared))
            time.sleep(_POLL_SECONDS)


def _resident_in(process: psutil.Process) -> tuple[int, int]:
    with contextlib.suppress(OSError):
        return _resident(Path(f"/proc/{process.pid}/status").read_bytes())
    return 0, 0


class _MallocInfo(ctypes.Structure):
    _fields_ = (
        ("earlier", ctypes.c_size_t * 4),
        ("mapped_bytes", ctypes.c_size_t),
        ("later", ctypes.c_size_t * 5),
    )


def watch_pretend_card(board: Board, rank: int) -> None:
    """From now on, notes after each of this rank's operations what the ranks hold in large blocks and shared pages.

    That leaves out the interpreter's own growth. The pretend card's tensors are really in host memory, so they are
    taken off. It does not really round pinned memory up or keep it for reuse, so that is added from its books.
    """
    for name in _IMPORTED_ON_THE_WAY:
        importlib.import_module(name)
    libc = ctypes.CDLL(None)
    libc.mallinfo2.restype = _MallocInfo
    libc.malloc_trim(0)
    libc.mallopt(_M_MMAP_THRESHOLD, _SMALLEST_MAPPED)  # each tensor has pages of its own, as in a large model
    at_first = libc.mallinfo2().mapped_bytes
    status = os.open("/proc/self/status", os.O_RDONLY)
    places = sys.modules["pretend_cuda.places"]
    device = sys.modules["pretend_cuda.dispatch"]._Device
    dispatch = device.__torch_dispatch__
    lock = fcntl.flock
    rows = np.asarray(board.rows)
    is_communicating = False

    def note():
        _, shared = _resident(os.pread(status, 4096, 0))
        in_blocks = libc.mallinfo2().mapped_bytes - at_first
        on_cards = sum(usage.current for usage in places.usage_of_card.values())
        only_in_the_books = places.pinned_pool.locked.current - places.pinned_pool.requested.current
        rows[rank, [_OWN, _SHARED]] = in_blocks - on_cards + only_in_the_books, shared
        board.note(rank, rows[:, _OWN].sum() + rows[:, _SHARED].max())

    def dispatch_and_note(mode, operation, *args, **kwargs):
        nonlocal is_communicating
        result = dispatch(mode, operation, *args, **kwargs)
        if operation.namespace == "_c10d_functional":
            is_communicating = "wait" not in str(operation)
        is_staging = (
            is_communicating or "c10d" in operation.namespace
        )  # gloo's copies, which NCCL does not make
        if result is not NotImplemented and not is_staging:
            note()
        return result

    def note_and_lock(*args):
        note()  # or what this rank has just freed would count for as long as it waits
        return lock(*args)

    device.__torch_dispatch__ = dispatch_and_note
    fcntl.flock = note_and_lock
