"""What a rehearsal may use, and the watch that holds it to that."""

import contextlib
import os
import shutil
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.units import GIB, gib
from ckptlaunch.job import values

MEMORY_VARIABLE = "CKPTLAUNCH_REHEARSAL_MEMORY"
TIME_VARIABLE = "CKPTLAUNCH_REHEARSAL_SECONDS"
_DISK_LEFT_FREE = GIB


class Limits(NamedTuple):
    memory: int
    seconds: float
    may_be_unprotected: bool  # whether the script may run on a machine that cannot contain it


def read_limits(memory: str | None = None, seconds: str | None = None, *, may_be_unprotected: bool) -> Limits:
    """The limits from the options, or else from the environment, which is how `run` and `plan` are told."""
    usual_memory = min(8 * GIB, psutil.virtual_memory().total // 2)
    try:
        return Limits(
            memory=values.memory(memory or os.environ.get(MEMORY_VARIABLE) or usual_memory),
            seconds=values.positive(seconds or os.environ.get(TIME_VARIABLE) or 600),
            may_be_unprotected=may_be_unprotected,
        )
    except InputError as error:
        raise InputError(f"A rehearsal's limit: {error}") from None


class Watch:
    def __init__(self, limits: Limits, scratch: Path) -> None:
        self._limits = limits
        self._scratch = scratch
        self._deadline = time.monotonic() + limits.seconds
        self._least_disk = min(_DISK_LEFT_FREE, shutil.disk_usage(scratch).free // 2)

    def broken_limit(self, child: psutil.Process) -> str | None:
        """The message for the limit that the child has gone over, if any."""
        if _memory_of(child) > self._limits.memory:
            return (
                f"The rehearsal went over its memory cap of {gib(self._limits.memory)}. Load less data, or "
                f"raise the cap: {MEMORY_VARIABLE}=16GiB, or `rehearse --memory-limit`."
            )
        if time.monotonic() > self._deadline:
            return (
                f"The rehearsal went over its time limit of {self._limits.seconds:g} s. Prepare less data, or "
                f"raise the limit: {TIME_VARIABLE}=3600, or `rehearse --time-limit`."
            )
        if shutil.disk_usage(self._scratch.parent).free < self._least_disk:
            return (
                f"The rehearsal was about to fill the disk of {self._scratch.parent}, which takes all that the "
                "script writes or moves. Set TMPDIR to a folder on a larger one."
            )
        return None


def _memory_of(child: psutil.Process) -> int:
    """Without mapped files, such as Arrow tables, and without what forked workers share."""
    total = 0
    with contextlib.suppress(psutil.Error):
        own = child.memory_info()
        total = own.rss - getattr(own, "shared", 0)
        for worker in child.children(recursive=True):
            total += worker.memory_full_info().uss
    return total
