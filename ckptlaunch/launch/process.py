"""Run one launch under the guardian, and pass on the signals that ckptlaunch gets."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence

from ckptlaunch.common.run_folder import RunFolder
from ckptlaunch.common.signals import handling_signals
from ckptlaunch.launch.guardian import guardian_command
from ckptlaunch.launch.output import STDERR, STDOUT, Log, OutputRelay


class Supervisor:
    """Runs launches, and turns the signals that ckptlaunch gets into requests to stop.

    SIGUSR1 asks a Trainer to save and stop. So does SIGTERM, with `save_on_sigterm`. Other signals just stop.
    """

    def __init__(self, folder: RunFolder, log: Log, save_on_sigterm: bool) -> None:
        self.folder = folder
        self.log = log
        self.save_on_sigterm = save_on_sigterm
        self.stopped_by: int | None = None
        self.asked_to_save_by: int | None = None
        self._received: list[int] = []

    def catching_signals(self) -> contextlib.AbstractContextManager[None]:
        numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGUSR1]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup it stays ignored
            numbers.append(signal.SIGHUP)
        return handling_signals(numbers, self._received.append)

    def run(self, command: Sequence[str], variables: Mapping[str, str]) -> int:
        """Runs a command under the guardian, and returns its exit code."""
        self.log.last_errors.clear()
        guardians_end, control_pipe = os.pipe()
        output = OutputRelay(STDOUT, self.log)
        errors = OutputRelay(STDERR, self.log)
        # In a session of its own, so that Ctrl-C reaches the ranks once, through us.
        guardian = subprocess.Popen(
            guardian_command(command, guardians_end, hold_sigterm=self.save_on_sigterm),
            env={**os.environ, **variables},
            stdout=output.write_end,
            stderr=errors.write_end,
            pass_fds=[guardians_end, self.log.file.fileno()],  # the folder stays locked until no rank is left
            start_new_session=True,
        )
        os.close(guardians_end)
        for relay in (output, errors):
            os.close(relay.write_end)
            relay.start()
        try:
            while guardian.returncode is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    guardian.wait(0.1)
                self._pass_on_signals(control_pipe)
        finally:
            os.close(control_pipe)
        for relay in (output, errors):
            relay.finish()
        return guardian.returncode

    def _pass_on_signals(self, control_pipe: int) -> None:
        while self._received:
            if for_the_ranks := self._handle(self._received.pop(0)):
                with contextlib.suppress(BrokenPipeError):
                    os.write(control_pipe, bytes([for_the_ranks]))

    def _handle(self, number: int) -> int | None:
        """Acts on a signal. If the ranks are to stop now, returns the signal to stop them with."""
        saves_on_this_sigterm = number == signal.SIGTERM and self.save_on_sigterm and self._can_save()
        if number == signal.SIGUSR1 or saves_on_this_sigterm:
            self.asked_to_save_by = self.asked_to_save_by or number
            with contextlib.suppress(OSError):
                self.folder.stop_request.touch()
            return None
        if self.stopped_by:  # they are stopping already, and a second Ctrl-C does not wait for that
            return signal.SIGKILL if number == signal.SIGINT else None
        self.stopped_by = number
        return signal.SIGTERM if number == signal.SIGQUIT else number

    def _can_save(self) -> bool:
        return any(rank.get("can_save") or rank.get("saved_and_stopped") for rank in self.folder.ranks())
