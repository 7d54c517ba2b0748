"""What the system refused, such as an unreadable folder or a full disk, in one line."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import click

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FIXES = {
    **dict.fromkeys(_FULL, "Free some space, or write somewhere else."),
    **dict.fromkeys((errno.EACCES, errno.EPERM), "Check the permissions."),
}


@contextlib.contextmanager
def closed_streams_replaced() -> Iterator[None]:
    """After `>&-` Python has None for the stream. The caller wants no output, and still gets the exit code."""
    redirections = ((sys.stdout, contextlib.redirect_stdout), (sys.stderr, contextlib.redirect_stderr))
    with contextlib.ExitStack() as stack:
        for stream, redirect in redirections:
            if stream is None:
                nowhere = stack.enter_context(Path(os.devnull).open("w", encoding="utf-8"))
                stack.enter_context(redirect(nowhere))
        yield


def report_system_error(error: OSError) -> None:
    with contextlib.suppress(OSError):  # stderr may be as full as stdout
        click.echo(f"Error: {_message(error)}", err=True)
    _discard_unwritable_output()


def _message(error: OSError) -> str:
    cause = error.strerror or str(error)
    fix = _FIXES.get(error.errno or 0)
    if error.filename is not None:
        return f"Cannot use {str(error.filename)[:200]}: {cause}. {fix or 'Check the path.'}"
    if error.errno in (*_FULL, errno.EBADF):
        return f"Cannot write the output: {cause}. {fix or 'Send it to a file or a terminal.'}"
    return f"The system refused: {cause}. {fix or ''}".strip()


def _discard_unwritable_output() -> None:
    """Python flushes both streams as it exits, and would report the same failure again, with exit code 120."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
