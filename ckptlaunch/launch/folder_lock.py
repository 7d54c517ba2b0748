"""Keep every other command out of a live run's folder.

A run locks its log. As some cluster file systems have no locks, or none between nodes, it also keeps touching a file.
"""

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Iterator
from typing import BinaryIO

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.run_folder import RunFolder

_SECONDS_BETWEEN_BEATS = 1
_SECONDS_TO_LISTEN = 4
_SECONDS_LONG_DEAD = 300  # more than the clocks of two nodes differ by
_SECONDS_FOR_ORPHANS = 15  # the ranks of a run that was killed hold its lock until they have been ended


class FolderInUseError(InputError):
    def __init__(self, folder: RunFolder) -> None:
        super().__init__(f"Another run is using {folder.path}. Wait for it to end, or choose another --out.")


@contextlib.contextmanager
def claimed(folder: RunFolder) -> Iterator[BinaryIO]:
    """Takes the folder for a run, and yields its log. Whoever inherits that file holds the lock too."""
    _refuse_if_beating(folder)
    folder.path.mkdir(parents=True, exist_ok=True)
    with folder.log.open("ab", buffering=0) as log:
        _lock(log, fcntl.LOCK_EX, folder)
        with _beating(folder):
            yield log


@contextlib.contextmanager
def while_idle(folder: RunFolder) -> Iterator[None]:
    """Raises FolderInUseError if a run is live in the folder. It writes nothing there."""
    _refuse_if_beating(folder)
    with contextlib.ExitStack() as files:
        with contextlib.suppress(OSError):
            if folder.log.is_file():
                _lock(files.enter_context(folder.log.open("rb")), fcntl.LOCK_SH, folder)
        yield


def _lock(log: BinaryIO, kind: int, folder: RunFolder) -> None:
    was_killed = _last_beat(folder) is not None
    deadline = time.monotonic() + (_SECONDS_FOR_ORPHANS if was_killed else 0)
    while _is_locked_by_another(log, kind):
        if time.monotonic() >= deadline:
            raise FolderInUseError(folder)
        time.sleep(0.1)


def _is_locked_by_another(log: BinaryIO, kind: int) -> bool:
    """Takes the lock if it can."""
    try:
        fcntl.flock(log, kind | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)  # any other means that there are no locks here
    return False


def _last_beat(folder: RunFolder) -> float | None:
    try:
        with folder.heartbeat.open("rb") as file:  # NFS asks its server only for a file that is opened
            return os.fstat(file.fileno()).st_mtime
    except OSError:
        return None


def _refuse_if_beating(folder: RunFolder) -> None:
    first = _last_beat(folder)
    if first is None or time.time() - first > _SECONDS_LONG_DEAD:
        return
    deadline = time.monotonic() + _SECONDS_TO_LISTEN
    while (latest := _last_beat(folder)) == first and time.monotonic() < deadline:
        time.sleep(0.1)
    if latest not in (first, None):
        raise FolderInUseError(folder)


@contextlib.contextmanager
def _beating(folder: RunFolder) -> Iterator[None]:
    ended = threading.Event()

    def beat() -> None:
        with contextlib.suppress(OSError):
            folder.heartbeat.parent.mkdir(exist_ok=True)
            folder.heartbeat.touch()

    def keep_beating() -> None:
        while not ended.wait(_SECONDS_BETWEEN_BEATS):
            beat()

    beat()
    heart = threading.Thread(target=keep_beating, daemon=True)
    heart.start()
    try:
        yield
    finally:
        ended.set()
        heart.join()
        with contextlib.suppress(OSError):
            folder.heartbeat.unlink()
            folder.heartbeat.parent.rmdir()
