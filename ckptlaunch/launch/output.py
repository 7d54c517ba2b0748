"""Pass the ranks' output through to the terminal as it comes, and keep it in the log."""

import codecs
import contextlib
import math
import os
import select
import termios
import threading
import tty
from collections import deque
from typing import BinaryIO

from ckptlaunch.common.secrets.hiding_streams import Hider

_PAUSE_SECONDS = 0.05  # after it, a line is shown though it has not ended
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
        self._hiders = {False: Hider(), True: Hider()}

    def write(self, text: str, is_error: bool = False, more_follows: bool = False) -> None:
        hider = self._hiders[is_error]
        text = hider.take(text) if more_follows else hider.take(text) + hider.finish()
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
        # Bytes that are not UTF-8 are shown as they came.
        decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        hider = Hider()
        has_ended_its_line = True
        while chunk := self._read():
            text = decoder.decode(chunk)
            self._show(hider.take(text))
            self._add_to_log(text, more_follows=True)
            has_ended_its_line = chunk.endswith((b"\n", b"\r"))
            if not has_ended_its_line and not select.select([self._read_end], [], [], _PAUSE_SECONDS)[0]:
                self._show(hider.pause())
        rest = decoder.decode(b"", final=True)
        self._show(hider.take(rest) + hider.finish())
        self._add_to_log(rest if has_ended_its_line else f"{rest}\n", more_follows=False)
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

    def _show(self, text: str) -> None:
        chunk = text.encode(errors="surrogateescape")
        with contextlib.suppress(OSError):  # a terminal that has gone does not stop the training
            written = 0
            while written < len(chunk):
                written += os.write(self.stream, chunk[written:])

    def _add_to_log(self, text: str, more_follows: bool) -> None:
        self.log.write(text.replace("\r", "\n"), self.stream == STDERR, more_follows)
