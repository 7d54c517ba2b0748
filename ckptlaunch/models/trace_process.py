"""The child process that traces models. Importing the libraries is most of its cost, so it serves a whole plan."""

import atexit
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from ckptlaunch.models.trace_protocol import Answer, Request

_MOST_SECONDS = 300  # for one answer
_SECONDS_BETWEEN_SIGNS = 10


class _IdleError(Exception):
    """The process had been left without a question, and had ended itself."""


class TraceProcess:
    def __init__(self) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-m", "ckptlaunch.weightless"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            # Some models make their masks in the order of a set, which would change their trace from run to run.
            env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONHASHSEED": "0"},
        )

    def ask(self, request: Request, still_waiting: Callable[[int], None]) -> Answer:
        """Raises `ChildProcessError` with the cause if the process gives no answer."""
        questions, answers = self._process.stdin, self._process.stdout
        assert questions is not None
        assert answers is not None
        try:
            questions.write(json.dumps(request).encode() + b"\n")
            questions.flush()
        except BrokenPipeError:
            raise ChildProcessError(self._why_it_ended()) from None
        start = time.monotonic()
        while not select.select([answers], [], [], _SECONDS_BETWEEN_SIGNS)[0]:
            seconds = int(time.monotonic() - start)
            if seconds >= _MOST_SECONDS:
                raise ChildProcessError(f"its code ran for {_MOST_SECONDS} s without finishing one pass")
            still_waiting(seconds)
        line = answers.readline()
        if not line:
            raise ChildProcessError(self._why_it_ended())
        answer: Answer = json.loads(line)
        return answer

    def _why_it_ended(self) -> str:
        code = self._process.wait()
        if code == 0:
            raise _IdleError
        if code == -signal.SIGSEGV:
            return "native code read a tensor, and a trace's tensors have no data"
        if code < 0:
            return f"its process was ended by signal {-code}"
        self._errors.seek(0)
        last_line = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        return last_line[:300] or f"its process ended with exit code {code}"

    def close(self) -> None:
        self._process.kill()
        with suppress(BrokenPipeError):
            self._process.communicate()
        self._errors.close()


@cache
def _running() -> TraceProcess:
    atexit.register(end_trace_process)
    return TraceProcess()


def ask_trace_process(request: Request, still_waiting: Callable[[int], None]) -> Answer:
    try:
        try:
            return _running().ask(request, still_waiting)
        except _IdleError:
            end_trace_process()
            return _running().ask(request, still_waiting)
    except _IdleError:  # a model's own code has called `exit`
        end_trace_process()
        return Answer(error="its code ended the process")
    except ChildProcessError as error:
        end_trace_process()
        return Answer(error=str(error))
    except BaseException:  # an answer that is still to come must not be taken for the next one
        end_trace_process()
        raise


def end_trace_process() -> None:
    """Frees the child's memory. The next trace, if there is one, starts another."""
    if _running.cache_info().currsize:
        _running().close()
        _running.cache_clear()
