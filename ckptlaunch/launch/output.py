"""Pass the ranks' output through to the terminal as it comes, and keep it in the log."""

import contextlib
import os
import termios
import threading
import tty
from collections import deque
from collections.abc import Sequence
from typing import BinaryIO

from ckptlaunch.common.secrets import hide

_LONGEST_LINE = 2**20
_LAST_LINES = 400


class Log:
    def __init__(self, file: BinaryIO, secrets: Sequence[str]) -> None:
        self.file, self.secrets = file, secrets
        self.last_errors: deque[str] = deque(maxlen=_LAST_LINES)  # kept here too, as the disk may be full

    def write(self, text: str, is_error: bool = False) -> None:
        text = hide(text, self.secrets)
        if is_error:
            self.last_errors.extend(line[:2000] for line in text.splitlines() if line.strip())
        with contextlib.suppress(OSError, ValueError):
            self.file.write(text.encode(errors="replace"))


class Passage(threading.Thread):
    """From `inlet` to one of our own streams. It is a terminal where ours is, so progress bars behave the same."""

    def __init__(self, stream: int, log: Log) -> None:
        super().__init__(daemon=True)
        self.stream, self.log = stream, log
        try:
            size = termios.tcgetwinsize(stream)
            self._outlet, self.inlet = os.openpty()
            tty.setraw(self.inlet)
            termios.tcsetwinsize(self.inlet, size)
        except (OSError, termios.error):
            self._outlet, self.inlet = os.pipe()

    def run(self) -> None:
        unfinished = b""
        while chunk := self._read():
            with contextlib.suppress(OSError):  # a terminal that has gone does not stop the training
                written = 0
                while written < len(chunk):
                    written += os.write(self.stream, chunk[written:])
            # The log takes whole lines, so that a token is never split past recognition.
            lines, newline, unfinished = (unfinished + chunk).replace(b"\r", b"\n").rpartition(b"\n")
            if len(unfinished) > _LONGEST_LINE:
                lines, newline, unfinished = lines + newline + unfinished, b"", b""
            self._keep(lines + newline)
        self._keep(unfinished + b"\n" if unfinished else b"")
        os.close(self._outlet)

    def _read(self) -> bytes:
        try:
            return os.read(self._outlet, 2**16)
        except OSError:  # how a terminal says that its last writer has left
            return b""

    def _keep(self, data: bytes) -> None:
        self.log.write(data.decode(errors="replace"), is_error=self.stream == 2)
