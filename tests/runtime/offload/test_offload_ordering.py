"""The waits are enough, and each one is needed: shown on a link that punishes every race."""

import ast
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

from ckptlaunch.runtime import checkpoint_blocks, offload
from ckptlaunch.runtime.offload.link import CudaLink
from ckptlaunch.runtime.offload.pool import HostPool
from ckptlaunch.runtime.offload.stash import OffloadError
from tests.runtime.offload import gradient_cases
from tests.runtime.offload.adversarial_link import AdversarialLink, AllocationClock
from tests.runtime.offload.gradient_cases import CASES, batch, loss, plain, same, stack


def waits_in_the_source():
    return [
        pytest.param((str(path), node.lineno), id=f"{path.name}:{node.lineno}")
        for path in sorted(Path(offload.__file__).parent.glob("*.py"))
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "").startswith("wait_for_")
    ]


WAITS = waits_in_the_source()


def run_against_adversary(case, ignored_wait=None, **settings):
    give_back = HostPool.give_back

    def poison_and_give_back(pool, buffer):
        link.poison_released(buffer)
        give_back(pool, buffer)

    with AllocationClock() as clock, mock.patch.object(HostPool, "give_back", poison_and_give_back):
        link = AdversarialLink(clock, ignored_wait)
        result = case(lambda blocks: checkpoint_blocks(blocks, True, link=lambda _: link, **settings), "cpu")
        link.wait_for_copy(link.copy([]))
    return result, link


def reference(case):
    # Some operators take another route under a dispatch mode.
    with AllocationClock():
        return case(plain, "cpu")


@pytest.mark.parametrize("settings", [{}, {"keep_last": False}, {"overlap": False}], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_gradients_survive_the_worst_legal_order(case, settings):
    actual, link = run_against_adversary(case, verify=False, **settings)
    assert same(actual, reference(case))
    assert link.stray_writes == 0


def test_both_ends_of_both_copies_have_a_wait():
    assert len(WAITS) == 4


@pytest.mark.parametrize("wait", WAITS)
def test_removing_any_one_wait_gives_a_wrong_gradient(wait):
    actual, _ = run_against_adversary(gradient_cases.dropout, wait, verify=False)
    assert not same(actual, reference(gradient_cases.dropout))


@pytest.mark.parametrize("wait", WAITS)
def test_the_checksum_stops_the_first_step_when_a_wait_is_missing(wait):
    with pytest.raises(OffloadError, match=r"block \d \(Block\).*checksum.*overlap=False"):
        run_against_adversary(gradient_cases.dropout, wait)


def test_only_the_first_step_pays_for_checksums():
    model = stack()
    checkpoint_blocks(model, offload=True)
    with mock.patch.object(offload.stash, "checksum", wraps=offload.stash.checksum) as checksum:
        loss(model(batch())).backward()
        assert checksum.call_count == 2 * (len(model) - 1)
        loss(model(batch())).backward()
        assert checksum.call_count == 2 * (len(model) - 1)


def test_the_cuda_link_orders_the_two_streams_and_copies_on_the_side(monkeypatch):
    cuda = mock.Mock()

    @contextmanager
    def on_stream(stream):
        cuda.enter(stream)
        yield
        cuda.leave()

    monkeypatch.setattr(torch.cuda, "Stream", lambda device: cuda.side)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: cuda.compute)
    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    link = CudaLink(torch.device("cuda", 0))
    link.wait_for_compute()
    link.wait_for_copy(link.copy([(cuda.destination, cuda.source)]))
    assert cuda.mock_calls == [
        mock.call.side.wait_stream(cuda.compute),
        mock.call.enter(cuda.side),
        mock.call.destination.copy_(cuda.source, non_blocking=True),
        mock.call.leave(),
        mock.call.side.record_event(),
        mock.call.compute.wait_event(cuda.side.record_event.return_value),
    ]
