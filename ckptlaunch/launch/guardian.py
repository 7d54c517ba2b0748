"""The process between ckptlaunch and the launcher, whose one job is to leave nothing running.

Each rank leads its own session, so no process group holds them all. The guardian adopts every orphan below it
instead. It holds one end of a pipe from ckptlaunch: a byte is a signal to pass on, and the pipe's end means
that ckptlaunch has died, even by SIGKILL.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence

import psutil

GRACE_SECONDS = 10
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def guarded(command: Sequence[str], lifeline: int, hold_sigterm: bool) -> list[str]:
    """`hold_sigterm` keeps the launcher alive when a scheduler sends SIGTERM to every process."""
    return [sys.executable, "-m", "ckptlaunch.launch.guardian", str(lifeline), str(hold_sigterm), *command]


def signal_each(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


class _Guardian:
    def __init__(self, lifeline: int, hold_sigterm: bool, command: Sequence[str]) -> None:
        self.lifelines = [lifeline]
        self.terminate = signal.SIGHUP if hold_sigterm else signal.SIGTERM

        def prepare() -> None:
            _prctl(_PR_SET_PDEATHSIG, self.terminate)  # should the guardian itself be killed
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM] * hold_sigterm)

        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        self.launcher = subprocess.Popen(command, preexec_fn=prepare, process_group=0)

    def wait(self) -> int | None:
        """Reaps what has ended, and returns a signal that ckptlaunch asks for."""
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self.launcher.pid:
                    self.launcher.returncode = os.waitstatus_to_exitcode(ended[1])
        if not select.select(self.lifelines, [], [], 0.05)[0]:
            return None
        if order := os.read(self.lifelines[0], 1):
            return order[0]
        self.lifelines = []
        return signal.SIGTERM

    def run(self) -> int:
        number = None
        while self.launcher.returncode is None and number is None:
            number = self.wait()
        deadline = time.monotonic() + GRACE_SECONDS
        if number is not None:
            with contextlib.suppress(ProcessLookupError):  # the launcher passes it on to its ranks
                os.killpg(self.launcher.pid, self.terminate if number == signal.SIGTERM else number)
        asked: set[psutil.Process] = set()
        # A process stuck in a driver outlives even SIGKILL, so this too has an end.
        while (left := psutil.Process().children(recursive=True)) and time.monotonic() < deadline + 60:
            if time.monotonic() >= deadline:
                signal_each(left, signal.SIGKILL)
            elif self.launcher.returncode is not None:
                signal_each(set(left) - asked, signal.SIGTERM)
                asked.update(left)
            if self.wait() == signal.SIGKILL:
                deadline = time.monotonic()
        code = -signal.SIGKILL if self.launcher.returncode is None else self.launcher.returncode
        return code if code >= 0 else 128 - code


def main(lifeline: str, hold_sigterm: str, *command: str) -> int:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    # Inherited by everything below: SLURM sends its warning to every process, and by default it kills.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    return _Guardian(int(lifeline), hold_sigterm == "True", command).run()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
