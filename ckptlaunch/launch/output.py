"""Pass the ranks' output through to the terminal as it comes, and keep it in the log."""

import contextlib
import math
import os
import select
import termios
import threading
import tty
from collections import deque
from typing import BinaryIO

from ckptlaunch.common.secrets import hide

_LONGEST_LINE = 2**20  # beyond it, a line is logged before it has ended
_LARGEST_PIPE = 2**20
_SECONDS_FOR_A_SLOW_READER = 20
_LAST_LINES = 400
_LONGEST_KEPT_ERROR = 2000

STDOUT = 1
STDERR = 2


class Log:
    """The run's log, which never holds a secret."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.last_errors: deque[str] = deque(maxlen=_LAST_LINES)  # kept here too, as the disk may be full

    def write(self, text: str, is_error: bool = False) -> None:
        text = hide(text)
        if is_error:
            self.last_errors.extend(line[:_LONGEST_KEPT_ERROR] for line in text.splitlines() if line.strip())
        with contextlib.suppress(OSError, ValueError):
            self.file.write(text.encode(errors="replace"))


class OutputRelay(threading.Thread):
    """Copies what is written to `write_end` to one of our own streams, and to the log.

    It is a terminal where our stream is one, so that progress bars behave the same.
    """

    def __init__(self, stream: int, log: Log) -> None:
        super().__init__(daemon=True)
        self.stream = stream
        self.log = log
        self._bytes_left: float = math.inf
        try:
            size = termios.tcgetwinsize(stream)
            self._read_end, self.write_end = os.openpty()
            tty.setraw(self.write_end)
            termios.tcsetwinsize(self.write_end, size)
        except (OSError, termios.error):
            self._read_end, self.write_end = os.pipe()

    def run(self) -> None:
        unfinished = b""
        while chunk := self._read():
            self._show(chunk)
            # The log takes whole lines, so that a token is never split past recognition.
            lines, newline, unfinished = (unfinished + chunk).replace(b"\r", b"\n").rpartition(b"\n")
            self._add_to_log(lines + newline)
            if len(unfinished) > _LONGEST_LINE:
                self._add_to_log(unfinished)
                unfinished = b""
        if unfinished:
            self._add_to_log(unfinished + b"\n")
        os.close(self._read_end)

    def finish(self) -> None:
        """Passes on what has been written so far, and stops. A process beyond our reach may still hold the pipe."""
        self._bytes_left = _LARGEST_PIPE
        self.join(_SECONDS_FOR_A_SLOW_READER)

    def _read(self) -> bytes:
        """Waits for the next output. It is empty at the end."""
        while self._bytes_left > 0:
            is_finishing = self._bytes_left < math.inf
            if select.select([self._read_end], [], [], 0.2)[0]:
                try:
                    chunk = os.read(self._read_end, 2**16)
                except OSError:  # how a terminal says that its last writer has left
                    break
                if is_finishing:
                    self._bytes_left -= len(chunk)
                return chunk
            if is_finishing:
                break
        return b""

    def _show(self, chunk: bytes) -> None:
        with contextlib.suppress(OSError):  # a terminal that has gone does not stop the training
            written = 0
            while written < len(chunk):
                written += os.write(self.stream, chunk[written:])

    def _add_to_log(self, data: bytes) -> None:
        self.log.write(data.decode(errors="replace"), is_error=self.stream == STDERR)
