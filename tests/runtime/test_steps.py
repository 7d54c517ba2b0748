"""What a rank measures of its steps."""

from torch import cuda

from ckptlaunch.runtime.steps import PeakMeter, Steps
from tests.support.commands import GIB


def test_the_peak_is_of_steady_steps_while_the_script_sees_its_own(monkeypatch):
    """CPU builds of torch keep no peak, so a counter with CUDA's three functions stands in."""
    peak = []
    monkeypatch.setattr(cuda, "max_memory_allocated", lambda: max(peak, default=0))
    monkeypatch.setattr(cuda, "max_memory_reserved", lambda: max(peak, default=0))
    monkeypatch.setattr(cuda, "reset_peak_memory_stats", lambda: peak.clear())
    steps = Steps(PeakMeter())
    for between, during in ((9, 7), (1, 3), (8, 4), (1, 2)):
        peak.append(between * GIB)
        steps.forward(64, 32)
        peak.append(during * GIB)
        steps.update()
    assert (steps.peak, cuda.max_memory_allocated()) == (4 * GIB, 9 * GIB)
    cuda.reset_peak_memory_stats()
    assert cuda.max_memory_allocated() == 0
