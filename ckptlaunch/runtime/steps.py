"""The speed and the peak memory of steady training steps: not the first, and without evaluation or saving."""

import time
from collections import deque
from statistics import median
from typing import Any

import torch

from ckptlaunch.common import patching

_RECENT_STEPS = 1000


class PeakMeter:
    """Reads torch's peak over an interval. That takes resetting it, so the script is shown the peak it would see."""

    def __init__(self) -> None:
        # torch's own functions, taken before they are patched.
        self.read = torch.cuda.max_memory_allocated
        self._reset = torch.cuda.reset_peak_memory_stats
        self._erased = dict.fromkeys((self.read, torch.cuda.max_memory_reserved), 0)

        @patching.around("torch.cuda:max_memory_allocated", "torch.cuda:max_memory_reserved")
        def with_erased(read_peak: Any, *args: Any, **kwargs: Any) -> int:
            return max(int(read_peak(*args, **kwargs)), self._erased[read_peak])

        @patching.around("torch.cuda:reset_peak_memory_stats")
        def forget(reset: Any, *args: Any, **kwargs: Any) -> None:
            self._erased = dict.fromkeys(self._erased, 0)
            reset(*args, **kwargs)

    def restart(self) -> None:
        """Starts a new interval, and remembers the peaks that this erases."""
        self._erased = {read_peak: max(peak, read_peak()) for read_peak, peak in self._erased.items()}
        self._reset()


class Steps:
    """Measures training steps. One lasts from its first forward pass to the optimizer's update."""

    def __init__(self, meter: PeakMeter | None) -> None:
        self.meter = meter
        self.count = 0
        self.longest = 0  # sequence, in tokens
        self.peak: int | None = None
        self._rates: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._tokens: int | None = None  # of the step under way
        self._started_at: float | None = None

    def forward(self, tokens: int, length: int) -> None:
        """Notes a forward pass, which begins a step if none is under way."""
        if self._tokens is None:
            self._started_at = self._started_at or time.perf_counter()
            if self.meter:
                self.meter.restart()
        self._tokens = (self._tokens or 0) + tokens
        self.longest = max(self.longest, length)

    def update(self) -> None:
        """Ends the step that is under way."""
        if self._tokens is None:
            return
        # From update to update, so that loading data counts, and so does work that the GPU has yet to finish.
        now = time.perf_counter()
        self.count += 1
        if self.count > 1 and self._tokens and self._started_at:
            self._rates.append(self._tokens / (now - self._started_at))
        if self.count > 1 and self.meter:
            self.peak = max(self.peak or 0, self.meter.read())
        self._tokens = None
        self._started_at = now

    def interrupt(self) -> None:
        """Leaves the time until the next forward pass out of the speed."""
        self._started_at = None

    @property
    def tokens_per_second(self) -> float | None:
        """The median, which leaves out the pauses of a hand-written loop."""
        return median(self._rates) if self._rates else None
