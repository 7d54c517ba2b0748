"""Run one launch under the guardian, and pass on the signals that ckptlaunch gets."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence

from ckptlaunch.common.run_folder import RunFolder
from ckptlaunch.common.signals import handling_signals
from ckptlaunch.launch.guardian import GRACE_SECONDS, guarded
from ckptlaunch.launch.output import Log, Passage


class Supervisor:
    """SIGUSR1 asks a Trainer to save and stop. So does SIGTERM, with `save_on_sigterm`; other signals just stop."""

    def __init__(self, folder: RunFolder, log: Log, save_on_sigterm: bool) -> None:
        self.folder, self.log, self.save_on_sigterm = folder, log, save_on_sigterm
        self.stopped_by: int | None = None
        self.asked_to_save_by: int | None = None
        self._received: list[int] = []

    def catching_signals(self) -> contextlib.AbstractContextManager[None]:
        numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGUSR1]
        numbers += [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # nohup
        return handling_signals(numbers, self._received.append)

    def run(self, command: Sequence[str], variables: Mapping[str, str]) -> int:
        self.log.last_errors.clear()
        theirs, lifeline = os.pipe()
        passages = [Passage(stream, self.log) for stream in (1, 2)]
        # In a session of its own, so that Ctrl-C reaches the ranks once, through us.
        guardian = subprocess.Popen(
            guarded(command, theirs, self.save_on_sigterm),
            env={**os.environ, **variables},
            stdout=passages[0].inlet,
            stderr=passages[1].inlet,
            pass_fds=[theirs],
            start_new_session=True,
        )
        os.close(theirs)
        for passage in passages:
            os.close(passage.inlet)
            passage.start()
        try:
            while guardian.returncode is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    guardian.wait(0.1)
                while self._received:
                    if order := self._order_for(self._received.pop(0)):
                        with contextlib.suppress(BrokenPipeError):
                            os.write(lifeline, bytes([order]))
        finally:
            os.close(lifeline)
        for passage in passages:
            passage.join(2 * GRACE_SECONDS)
        return guardian.returncode

    def _order_for(self, number: int) -> int | None:
        """The signal for the guardian to stop the ranks with, if they are to stop now."""
        if number == signal.SIGUSR1 or (
            number == signal.SIGTERM and self.save_on_sigterm and self._can_save()
        ):
            self.asked_to_save_by = self.asked_to_save_by or number
            with contextlib.suppress(OSError):
                self.folder.stop_request.touch()
            return None
        if self.stopped_by:
            return signal.SIGKILL if number == signal.SIGINT else None
        self.stopped_by = number
        return signal.SIGTERM if number == signal.SIGQUIT else number

    def _can_save(self) -> bool:
        return any(rank.get("can_save") or rank.get("saved_and_stopped") for rank in self.folder.ranks())
