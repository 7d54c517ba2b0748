"""The process that started this rehearsal, as the child sees it."""

import contextlib
import json
import os
import signal
import sys
import threading
import time
from typing import Any, NoReturn

import psutil

from ckptlaunch.common.secrets import hide
from ckptlaunch.launch.guardian import signal_each
from ckptlaunch.rehearsal.containment import linux
from ckptlaunch.rehearsal.containment.levels import Containment
from ckptlaunch.rehearsal.containment.scratch import Scratch


class Parent:
    def __init__(self, scratch: Scratch) -> None:
        self.containment = Containment.NONE
        self._pid = os.getppid()
        # Opened now, since containment hides them.
        self._progress = scratch.progress.open("a", encoding="utf-8")
        self._result = scratch.result.open("a", encoding="utf-8")

    def say(self, message: str) -> None:
        print(message, file=self._progress, flush=True)

    def end(self, **result: Any) -> NoReturn:
        """Hands the result over and exits. An exception would let the script catch it, or save in a `finally`."""
        if "detail" in result:
            result["detail"] = hide(str(result["detail"]))
        print(
            json.dumps(result | {"containment": self.containment}, default=str), file=self._result, flush=True
        )
        with contextlib.suppress(OSError, ValueError):  # the script may have closed it
            sys.stdout.flush()
        _kill_descendants()
        os._exit(0)

    def leave_nothing_running(self) -> None:
        """Keeps hold of the script's daemons, and ends with the parent, which enforces the limits."""
        if sys.platform == "linux":
            linux.adopt_orphans()
        if os.getpgrp() == os.getpid():
            threading.Thread(target=self._end_once_gone, daemon=True).start()

    def _end_once_gone(self) -> None:
        while os.getppid() == self._pid:
            time.sleep(1)
        _kill_descendants()
        os.killpg(0, signal.SIGKILL)


def _kill_descendants() -> None:
    signal_each(psutil.Process().children(recursive=True), signal.SIGKILL)
