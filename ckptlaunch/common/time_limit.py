"""Interrupt work whose cost the input decides, such as matching a user's regular expression."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from ckptlaunch.common.signals import handling_signals


@contextlib.contextmanager
def processor_time_limit(seconds: float) -> Iterator[None]:
    """Raises TimeoutError inside the block. Processor time is counted, so a busy machine does not set it off.

    There is no limit on Windows or outside the main thread, where Python cannot take the signal.
    """
    if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        yield
        return
    with handling_signals([signal.SIGVTALRM], _time_out):
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _time_out(number: int) -> None:
    raise TimeoutError
