"""The benchmark's instruments, checked on a clock that the test controls."""

import itertools

import pytest
import simulated_link
import torch
from simulated_link import PeakMemory, SimulatedLink

from ckptlaunch.runtime import checkpoint_blocks
from tests.runtime.offload.gradient_cases import DEPTH, batch, loss, stack


def stalled_seconds(monkeypatch, copy_seconds, **settings):
    """Stalls in one step in which each block takes a second, forward and when recomputed."""
    seconds = [0]
    monkeypatch.setattr(simulated_link.time, "thread_time", lambda: seconds[0])
    model, ticks = stack(), itertools.count(1)
    for block in model:
        block.body.register_forward_pre_hook(lambda *_: seconds.__setitem__(0, next(ticks)))
    link = SimulatedLink(batch().nbytes / copy_seconds)
    checkpoint_blocks(model, offload=True, link=lambda _: link, **settings)
    loss(model(batch())).backward()
    return link.stalled_seconds


@pytest.mark.parametrize(
    ("settings", "exposed_copies"),
    [({}, 0), ({"keep_last": False}, 1), ({"overlap": False}, 2 * (DEPTH - 1))],
)
def test_a_copy_as_long_as_a_block_is_hidden_behind_it(monkeypatch, settings, exposed_copies):
    assert stalled_seconds(monkeypatch, 1, **settings) == exposed_copies


def test_a_slow_link_cannot_be_hidden(monkeypatch):
    assert stalled_seconds(monkeypatch, 10) == 2 * (10 * (DEPTH - 1)) - DEPTH - (DEPTH - 1)


def test_peak_memory_counts_what_is_alive_together_on_the_device():
    link, resident = SimulatedLink(1.0), torch.zeros(100, dtype=torch.uint8)
    with PeakMemory(link, [resident]) as memory:
        host = link.allocate_host(4096)
        for _ in range(3):
            host[:100].copy_(resident + 1)
    assert memory.peak_bytes == 200
