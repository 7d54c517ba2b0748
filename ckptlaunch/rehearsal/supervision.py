"""Follow a rehearsal's child until it ends, and leave nothing running."""

import contextlib
import os
import select
import signal
import sys
import time
from collections.abc import Callable
from typing import IO, NamedTuple

import psutil

from ckptlaunch.common.signals import handling_signals
from ckptlaunch.launch.guardian import signal_each
from ckptlaunch.rehearsal.limits import Watch

_SECONDS_BETWEEN_LOOKS = 0.1
_BYTES_KEPT = 2**16  # of the output's end


class Ending(NamedTuple):
    broken_limit: str | None
    last_output: str


def supervise(child: psutil.Popen, progress: IO[str], watch: Watch, say: Callable[[str], None]) -> Ending:
    """Passes progress on until the child ends or breaks a limit."""
    output = _Tail(child.stdout)
    # The child has a session of its own, so only this clean-up can end it.
    signals_as_exits = handling_signals(
        (signal.SIGTERM, signal.SIGHUP), lambda number: sys.exit(128 + number)
    )
    try:
        with signals_as_exits:
            while True:
                has_ended = child.poll() is not None
                output.read_for(_SECONDS_BETWEEN_LOOKS)
                for line in progress.readlines():
                    say(line.strip())
                broken_limit = None if has_ended else watch.broken_limit(child)
                if has_ended or broken_limit:
                    return Ending(broken_limit, output.text())
                if output.is_closed:
                    time.sleep(_SECONDS_BETWEEN_LOOKS / 10)
    finally:
        _kill(child)
        child.stdout.close()


def _kill(child: psutil.Popen) -> None:
    descendants = []
    with contextlib.suppress(psutil.Error):
        descendants = child.children(recursive=True)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    signal_each(descendants, signal.SIGKILL)  # some have left the group
    child.wait()


class _Tail:
    """The end of what comes through a pipe, in bounded memory."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self.is_closed = False
        self._pipe = pipe
        self._kept = b""

    def read_for(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.is_closed and (left := deadline - time.monotonic()) > 0:
            if select.select([self._pipe], [], [], left)[0]:
                chunk = os.read(self._pipe.fileno(), _BYTES_KEPT)
                self.is_closed = not chunk
                self._kept = (self._kept + chunk)[-_BYTES_KEPT:]

    def text(self) -> str:
        kept = self._kept
        if len(kept) == _BYTES_KEPT:  # its first line is cut, perhaps through a secret
            kept = kept.partition(b"\n")[2]
        return kept.decode(errors="replace")
