"""Run the launcher, pass its output through to the terminal and the log, and leave nothing running."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import psutil

from ckptlaunch.job.secrets import hide

_GRACE_SECONDS = 10


class Outcome(NamedTuple):
    returncode: int
    stopped_by: int | None  # the signal that ckptlaunch itself received


def supervise(
    command: Sequence[str], variables: Mapping[str, str], log_path: Path, secrets: Sequence[str]
) -> Outcome:
    received: list[int] = []
    stops = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {number: signal.signal(number, lambda number, _: received.append(number)) for number in stops}
    with log_path.open("a", encoding="utf-8") as log:
        # In a session of its own, so that Ctrl-C reaches the ranks once, through us.
        launcher = psutil.Popen(
            command,
            env={**os.environ, **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        pairs = ((launcher.stdout, sys.stdout), (launcher.stderr, sys.stderr))
        copiers = [threading.Thread(target=_copy, args=(*pair, log, secrets), daemon=True) for pair in pairs]
        for copier in copiers:
            copier.start()
        # Each rank leads its own session, and an orphan cannot be traced back, so they are noted while they run.
        family: set[psutil.Process] = {launcher}
        try:
            while launcher.poll() is None and not received:
                with contextlib.suppress(psutil.Error):
                    family.update(launcher.children(recursive=True))
                    launcher.wait(0.2)
        finally:
            _end(family, received[0] if received else signal.SIGTERM)
            for number, handler in handlers.items():
                signal.signal(number, handler)
        for copier in copiers:
            copier.join(_GRACE_SECONDS)
    return Outcome(launcher.returncode or 0, received[0] if received else None)


def _end(family: set[psutil.Process], number: int) -> None:
    for sent in (number, signal.SIGKILL):
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.send_signal(sent)
        family = set(psutil.wait_procs(family, timeout=_GRACE_SECONDS)[1])


def _copy(source: IO[bytes], terminal: IO[str], log: IO[str], secrets: Sequence[str]) -> None:
    unfinished = b""
    while chunk := os.read(source.fileno(), 2**16):
        with contextlib.suppress(OSError, ValueError):
            os.write(terminal.fileno(), chunk)
        # The log takes whole lines, so that a token is never split past recognition.
        lines, newline, unfinished = (unfinished + chunk).replace(b"\r", b"\n").rpartition(b"\n")
        log.write(hide((lines + newline).decode(errors="replace"), secrets))
        log.flush()
    log.write(hide(unfinished.decode(errors="replace"), secrets))
