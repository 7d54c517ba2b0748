"""The pretend CUDA device has the habits of a card that the other tests rely on."""

import subprocess
import sys
import textwrap

import pytest

from tests.support.launching import on_pretend_cards

pytestmark = pytest.mark.slow

PRELUDE = """
import copy, io, pytest, threading, torch, torch.distributed as dist
host, card = torch.ones(4, 4), torch.ones(4, 4, device="cuda")
"""
HABITS = {
    "a result stays on its card": """
        assert str((card @ card).sum().device) == "cuda:0" and card[host.bool()].is_cuda
        assert (card * torch.tensor(2.0)).is_cuda and card.new_zeros(1).is_cuda and card.cpu().is_cpu
    """,
    "mixing devices raises": """
        for other in (host, host.to("cuda:1")):
            with pytest.raises(RuntimeError, match="same device"):
                card + other
        with pytest.raises(TypeError, match="numpy"):
            card.numpy()
    """,
    "each thread starts on the first card": """
        torch.cuda.set_device(1)
        made = [host.cuda()]
        thread = threading.Thread(target=lambda: made.append(host.cuda() + 1))
        thread.start(), thread.join()
        assert [tensor.device.index for tensor in made] == [1, 0]
    """,
    "only CUDA's autocast casts": """
        for dtype in (torch.bfloat16, torch.float16):
            with torch.autocast("cuda", dtype):
                assert (card @ card).dtype == dtype
        with torch.autocast("cpu"):
            assert (card @ card).dtype == torch.float32
    """,
    "a card has its own random numbers": """
        torch.manual_seed(0)
        hosts_state, cards_state = torch.get_rng_state(), torch.cuda.get_rng_state()
        drawn = torch.rand(8, device="cuda")
        assert torch.equal(torch.get_rng_state(), hosts_state)
        torch.cuda.set_rng_state(cards_state)
        assert torch.equal(torch.rand(8, device="cuda"), drawn)
    """,
    "memory is counted in blocks": """
        large = torch.empty(1000, dtype=torch.uint8, device="cuda")
        assert torch.cuda.memory_allocated() == 512 + 1024
        large.untyped_storage().resize_(0)
        del card
        assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (0, 512 + 1024)
    """,
    "pinned memory is rounded up and kept": """
        pinned = torch.empty(1025, dtype=torch.uint8, pin_memory=True)
        assert pinned.is_pinned() and not host.is_pinned()
        del pinned
        assert torch.cuda.host_memory_stats()["allocated_bytes.current"] == 2048
        assert card.to("cpu", non_blocking=True).is_pinned()
    """,
    "copies and files remember the card": """
        file = io.BytesIO()
        torch.save(card, file)
        assert copy.deepcopy(card).is_cuda and torch.load(io.BytesIO(file.getvalue())).is_cuda
        assert torch.load(io.BytesIO(file.getvalue()), map_location="cpu").is_cpu
    """,
    "NCCL refuses a tensor on the host": """
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(card)
        with pytest.raises(RuntimeError, match="device type cpu"):
            dist.all_reduce(host)
    """,
}


@pytest.mark.parametrize("habit", HABITS)
def test_it_behaves_as_a_card_does(tmp_path, habit):
    script = tmp_path / "habit.py"
    script.write_text(PRELUDE + textwrap.dedent(HABITS[habit]))
    with on_pretend_cards():
        done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
