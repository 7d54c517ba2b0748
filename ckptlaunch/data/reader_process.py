"""Run the child process that reads a data set, and show its progress."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from threading import Thread
from typing import IO, Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from ckptlaunch.data.data_protocol import MARK, Question

_SECONDS_BETWEEN_LINES = 10
_LONGEST_CAUSE = 300

ShowProgress = Callable[[str, float | None], None]  # the stage, and the share of it that is done


def ask_reader(question: Question, name: str, silent_seconds: float) -> dict[str, Any]:
    """The child's answer: the fields of a `Lengths`, or an error.

    It works in a folder that is deleted afterwards, so it imports no module of the user's and leaves nothing behind.
    """
    with (
        tempfile.TemporaryDirectory(prefix="ckptlaunch-data-") as scratch,
        _progress(name) as show,
        subprocess.Popen(
            [sys.executable, "-m", "ckptlaunch.data.child"],
            cwd=scratch,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as child,
    ):
        assert child.stdin is not None
        lines: SimpleQueue[str] = SimpleQueue()
        relay = Thread(target=_relay, args=(child.stdout, lines), daemon=True)
        relay.start()
        try:
            with suppress(BrokenPipeError), child.stdin:
                child.stdin.write(json.dumps(question).encode())
            return _answer(lines, show, silent_seconds)
        finally:
            child.kill()
            relay.join()


def _relay(output: IO[bytes], lines: SimpleQueue[str]) -> None:
    for line in output:
        lines.put(line.decode(errors="replace"))
    lines.put("")


def _answer(lines: SimpleQueue[str], show: ShowProgress, silent_seconds: float) -> dict[str, Any]:
    last_words = ""
    deadline = time.monotonic() + silent_seconds
    try:
        while line := lines.get(timeout=max(deadline - time.monotonic(), 0)):
            _, is_ours, text = line.partition(MARK)
            if not is_ours:
                last_words = line.strip()[:_LONGEST_CAUSE] or last_words
                continue
            message: dict[str, Any] = json.loads(text)
            if "stage" not in message:
                return message
            show(message["stage"], message["done"])
            deadline = time.monotonic() + silent_seconds
    except Empty:
        cause = f"reading it made no progress for {silent_seconds} s."
    else:
        cause = f"the process that read it died ({last_words or 'it may have run out of memory'})."
    return {
        "error": f"{cause} JSON Lines and Parquet files are the lightest to read.",
        "is_of_tokenizer": False,
    }


@contextmanager
def _progress(name: str) -> Iterator[ShowProgress]:
    """A bar on a terminal, and a line now and then in a log."""
    print(f"Reading the lengths of {name}. The result is cached.", file=sys.stderr, flush=True)
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _now_and_then()
        return
    columns = (TextColumn("  {task.description}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("starting", total=None)
        yield lambda stage, done: bar.update(task, description=stage, completed=done, total=done and 1)


def _now_and_then() -> ShowProgress:
    last_line = time.monotonic()

    def show(stage: str, done: float | None) -> None:
        nonlocal last_line
        if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            print(f"  {stage}" if done is None else f"  {stage}: {done:.0%}", file=sys.stderr, flush=True)
            last_line = time.monotonic()

    return show
