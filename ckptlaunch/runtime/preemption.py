"""Outlive the SIGTERM that SLURM sends to every process of a preempted job, for long enough to save."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from functools import cache
from typing import Any

from ckptlaunch.common import patching


def release_sigterm() -> bool:
    """Unblocks SIGTERM for the script. Returns whether the launcher had blocked it, as it does under --resume."""
    return signal.SIGTERM in signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _ignore_sigterm(*_: Any) -> None:
    """Does nothing: ckptlaunch gets the signal too, and asks for the save."""


@contextlib.contextmanager
def surviving_sigterm(wanted: bool) -> Iterator[None]:
    """Ignores SIGTERM inside the block, unless the script has a handler of its own."""
    script_handles_it = signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
    if not wanted or script_handles_it or threading.current_thread() is not threading.main_thread():
        yield
        return
    _prepare_children()
    signal.signal(signal.SIGTERM, _ignore_sigterm)
    try:
        yield
    finally:
        _restore_default()


def _restore_default() -> None:
    if signal.getsignal(signal.SIGTERM) is _ignore_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@cache
def _prepare_children() -> None:
    """Decides, once, how the processes that this rank starts take SIGTERM."""
    os.register_at_fork(after_in_child=_restore_default)  # a Pool ends its workers with SIGTERM

    @patching.around("torch.utils.data._utils.signal_handling:_set_worker_signal_handlers")
    def obey_only_the_rank(set_handlers: Any) -> None:
        """Lets only the rank end a data-loader worker, whose death would fail the step that is to be saved."""
        set_handlers()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_when_told_by, args=(os.getppid(),), daemon=True).start()


def _exit_when_told_by(parent: int) -> None:
    while True:
        sender = signal.sigwaitinfo([signal.SIGTERM]).si_pid
        is_orphaned = os.getppid() != parent
        if sender == parent or is_orphaned:
            os._exit(0)
