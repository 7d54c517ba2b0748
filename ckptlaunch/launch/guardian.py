"""The process between ckptlaunch and the launcher, whose one job is to leave nothing running.

Each rank leads its own session, so no process group holds them all. The guardian adopts every orphan below it
instead. It holds one end of the control pipe from ckptlaunch: a byte is a signal to pass on, and the pipe's end
means that ckptlaunch has died, even by SIGKILL.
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
_SECONDS_TO_END_UNASKED = 2  # the libraries' own helper processes notice that their rank has gone
_SECONDS_AFTER_SIGKILL = 60  # a process that is stuck in a driver outlives even that

# Options of Linux's prctl.
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def guardian_command(command: Sequence[str], control_pipe: int, hold_sigterm: bool) -> list[str]:
    """Returns the command line that runs `command` under a guardian.

    `hold_sigterm` keeps the launcher alive when a scheduler sends SIGTERM to every process.
    """
    guardian = [sys.executable, "-m", "ckptlaunch.launch.guardian"]
    return [*guardian, str(control_pipe), str(hold_sigterm), *command]


def shell_exit_code(returncode: int) -> int:
    """Gives a death by a signal, which Python writes as a negative number, as a shell would."""
    return returncode if returncode >= 0 else 128 - returncode


def signal_each(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _descendants() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


class _Guardian:
    def __init__(self, control_pipe: int, hold_sigterm: bool, command: Sequence[str]) -> None:
        self.control_pipe: int | None = control_pipe  # None once it has closed
        # A launcher that holds SIGTERM back needs another signal to be stopped with.
        self.stop_signal = signal.SIGHUP if hold_sigterm else signal.SIGTERM

        def prepare_launcher() -> None:
            _prctl(_PR_SET_PDEATHSIG, self.stop_signal)  # should the guardian itself be killed
            if hold_sigterm:
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        self.launcher = subprocess.Popen(command, preexec_fn=prepare_launcher, process_group=0)

    def run(self) -> int:
        """Waits for the launcher to end or for ckptlaunch to stop it, clears up, and returns its exit code."""
        number = None
        while self.launcher.returncode is None and number is None:
            self._reap()
            number = self._requested_signal()
        if number is not None:
            with contextlib.suppress(ProcessLookupError):  # the launcher passes it on to its ranks
                os.killpg(self.launcher.pid, self.stop_signal if number == signal.SIGTERM else number)
        elif self.launcher.returncode == 0:
            self._name_what_was_left()
        self._end_descendants()
        if self.launcher.returncode is None:
            return shell_exit_code(-signal.SIGKILL)
        return shell_exit_code(self.launcher.returncode)

    def _name_what_was_left(self) -> None:
        """Tells the user of the processes that a finished script left running, as they are about to be ended."""
        deadline = time.monotonic() + _SECONDS_TO_END_UNASKED
        while (left := _descendants()) and time.monotonic() < deadline:
            time.sleep(0.05)
            self._reap()
        names = set()
        for process in left:
            with contextlib.suppress(psutil.Error):
                names.add(process.name())
        if names:
            with contextlib.suppress(OSError):
                listed = ", ".join(sorted(names))
                print(
                    f"ckptlaunch: ending what the script left running: {listed}.", file=sys.stderr, flush=True
                )

    def _end_descendants(self) -> None:
        """Sends SIGTERM to what outlives the launcher, and SIGKILL to what outlives the grace period."""
        kill_at = time.monotonic() + GRACE_SECONDS
        asked: set[psutil.Process] = set()
        while time.monotonic() < kill_at + _SECONDS_AFTER_SIGKILL:
            left = _descendants()
            if not left:
                return
            if time.monotonic() >= kill_at:
                signal_each(left, signal.SIGKILL)
            elif self.launcher.returncode is not None:
                signal_each(left - asked, signal.SIGTERM)
                asked |= left
            self._reap()
            if self._requested_signal() == signal.SIGKILL:
                kill_at = time.monotonic()

    def _reap(self) -> None:
        """Collects the children that have ended, the launcher and adopted orphans alike."""
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if pid == 0:
                    return
                if pid == self.launcher.pid:
                    self.launcher.returncode = os.waitstatus_to_exitcode(status)

    def _requested_signal(self) -> int | None:
        """Waits a moment for ckptlaunch to ask for a signal. Its death asks for SIGTERM."""
        watched = [] if self.control_pipe is None else [self.control_pipe]
        readable, _, _ = select.select(watched, [], [], 0.05)
        if not readable:
            return None
        if byte := os.read(readable[0], 1):
            return byte[0]
        self.control_pipe = None
        return signal.SIGTERM


def main(control_pipe: str, hold_sigterm: str, *command: str) -> int:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    # Inherited by everything below: SLURM sends its warning to every process, and by default it kills.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    return _Guardian(int(control_pipe), hold_sigterm == "True", command).run()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
