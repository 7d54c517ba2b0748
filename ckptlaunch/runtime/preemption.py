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
    """Whether the launcher was holding SIGTERM back, as it does under --resume. The script must not inherit that."""
    return signal.SIGTERM in signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _carry_on(*_: Any) -> None:
    """ckptlaunch gets the signal too, and asks for the save."""


@contextlib.contextmanager
def surviving_sigterm(wanted: bool) -> Iterator[None]:
    script_handles_it = signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
    if not wanted or script_handles_it or threading.current_thread() is not threading.main_thread():
        yield
        return
    _prepare_children()
    signal.signal(signal.SIGTERM, _carry_on)
    try:
        yield
    finally:
        _restore_default()


def _restore_default() -> None:
    if signal.getsignal(signal.SIGTERM) is _carry_on:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@cache
def _prepare_children() -> None:
    os.register_at_fork(after_in_child=_restore_default)  # a Pool ends its workers with SIGTERM

    @patching.around("torch.utils.data._utils.signal_handling:_set_worker_signal_handlers")
    def obey_only_the_rank(set_handlers: Any) -> None:
        """A data-loader worker's death would fail the step that is about to be saved."""
        set_handlers()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_when_told_by, args=(os.getppid(),), daemon=True).start()


def _exit_when_told_by(parent: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent and os.getppid() == parent:
        pass
    os._exit(0)
