"""Streams and events. All work is done at once, so there is never anything to wait for."""

import time

from .places import resolve


class Event:
    def __init__(self, *_, **__):
        self._recorded_at = None

    def record(self, stream=None):
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end):
        return 1000 * (end._recorded_at - self._recorded_at)

    def query(self):
        return True

    def wait(self, stream=None):
        pass

    def synchronize(self):
        pass


class Stream:
    """It is also the context in which it is the current stream."""

    cuda_stream = 0

    def __init__(self, device=None, *_, **__):
        self.device = resolve("cuda" if device is None else device)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def query(self):
        return True

    def is_capturing(self):
        return False

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass

    def synchronize(self):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass
