"""The filter for text that comes in pieces, and for this process's own stdout and stderr."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TextIO

from ckptlaunch.common.secrets.secret_filter import (
    begins_a_known_secret,
    forget_secrets,
    hide,
    hide_within,
    learn_from_arguments,
)
from ckptlaunch.common.secrets.secret_shapes import PRIVATE_KEY
from ckptlaunch.common.secrets.shell_references import shell_words

_MOST_HELD = 2**16  # characters
_LONGEST_SECRET = 2**13


class Hider:
    """Hides the secrets in a stream. It holds an unfinished line back, as a secret may be cut anywhere."""

    def __init__(self) -> None:
        self._held = ""
        self._shown = 0  # characters of it, which stay to tell what the rest of their line is

    def take(self, text: str) -> str:
        """Returns what can be shown so far."""
        self._held += text
        end = max(self._held.rfind("\n"), self._held.rfind("\r")) + 1
        if len(self._held) - end > _MOST_HELD:
            return self._release(self._a_place_between_secrets())
        return self._release(self._outside_a_private_key(end))

    def pause(self) -> str:
        """Returns the unfinished line too, such as a prompt or a progress bar."""
        end = len(self._held) - begins_a_known_secret(self._held)
        return self._show(self._outside_a_private_key(end))

    def finish(self) -> str:
        return self._release(len(self._held))

    def _show(self, end: int) -> str:
        if end <= self._shown:
            return ""
        start, self._shown = self._shown, end
        return hide(self._held[:end], start)

    def _release(self, end: int) -> str:
        text = self._show(end)
        self._held = self._held[end:]
        self._shown -= end
        return text

    def _outside_a_private_key(self, end: int) -> int:
        """`end`, or the start of the key that it would cut. Only its first line says what the others are."""
        held = self._held
        start = held.rfind("-----BEGIN ", max(len(held) - _LONGEST_SECRET, 0), end)
        key = PRIVATE_KEY.match(held, start) if start >= 0 else None
        if key is None:
            return end
        may_go_on = not key["end"] and "\n" not in held[key.end() :].strip()
        return start if may_go_on or end < key.end() else end

    def _a_place_between_secrets(self) -> int:
        """Where to cut a line that is too long to hold."""
        held = self._held
        for end in range(len(held) - _LONGEST_SECRET, _LONGEST_SECRET, -_LONGEST_SECRET // 4):
            before, after = held[end - _LONGEST_SECRET : end], held[end : end + _LONGEST_SECRET]
            if hide(before) + hide(after) == hide(before + after):
                return end
        return len(held)


class HidingStream:
    """Stands in for stdout or stderr. It has no `buffer`, through which click would write past it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._hider = Hider()

    def write(self, text: str) -> int:
        self.write_hidden(self._hider.take(text))
        return len(text)

    def writelines(self, lines: Sequence[str]) -> None:
        self.write("".join(lines))

    def write_hidden(self, text: str) -> None:
        """Writes what has been through the filter already."""
        self._stream.write(text)

    def flush(self) -> None:
        self.write_hidden(self._hider.finish())
        self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        if name == "buffer":
            raise AttributeError(name)
        return getattr(self._stream, name)


def print_json(value: Any) -> None:
    """Prints data. It is filtered value by value, which no secret can turn into something other than JSON."""
    _print_as_it_is(json.dumps(hide_within(value), indent=2), sys.stdout)


def print_command(
    words: Sequence[str],
    variables: Mapping[str, str] | None = None,
    *,
    stderr: bool = False,
    lay_out: Callable[[list[str]], str] = " ".join,
) -> None:
    """Prints a command that can be pasted. A variable stands for each secret, since a mark would be run."""
    _print_as_it_is(lay_out(shell_words(words, variables or {})), sys.stderr if stderr else sys.stdout)


def _print_as_it_is(line: str, stream: TextIO) -> None:
    stream.flush()
    write = stream.write_hidden if isinstance(stream, HidingStream) else stream.write
    write(f"{line}\n")
    stream.flush()


@contextlib.contextmanager
def hiding_secrets(arguments: Sequence[str]) -> Iterator[None]:
    """For one command: whatever it prints passes the filter, which knows the secrets in its arguments."""
    forget_secrets()
    learn_from_arguments(arguments)
    output, errors = HidingStream(sys.stdout), HidingStream(sys.stderr)
    try:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
            yield
    finally:
        for stream in (output, errors):
            with contextlib.suppress(OSError):
                stream.flush()
