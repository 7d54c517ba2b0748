"""Two real ranks. Run as a script, this file is one of them."""

import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from ckptlaunch.runtime import checkpoint_blocks
from tests.runtime.offload.gradient_cases import batch, gradients, loss, same, stack
from tests.support.paths import ROOT


def ddp(model, device):
    return torch.nn.parallel.DistributedDataParallel(model)


def fsdp2(model, device):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh(device, (2,))
    for block in model:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def reward_gradients(wrap, device, *, offload):
    model = stack(device=device, dropout=0.2)
    handle = checkpoint_blocks(model if offload else [], offload)
    wrapped = wrap(model, device)
    torch.manual_seed(dist.get_rank())
    for _ in range(2):
        chosen, rejected = wrapped(batch(device)), wrapped(batch(device, rows=9))
        (loss(chosen) - loss(rejected)).backward()
    assert (handle.offloaded_bytes > 0) == offload
    return [gradient.full_tensor() if wrap is fsdp2 else gradient for gradient in gradients(model)]


def run_rank(rank, store, strategy, device):
    wrap = {"ddp": ddp, "fsdp2": fsdp2}[strategy]
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=90), world_size=2, rank=int(rank))
    assert same(reward_gradients(wrap, device, offload=True), reward_gradients(wrap, device, offload=False))
    dist.barrier()
    dist.destroy_process_group()


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize(
    ("strategy", "device"),
    [
        ("ddp", "cpu"),
        pytest.param("fsdp2", "cpu", marks=pytest.mark.slow),
        pytest.param("ddp", "cuda", marks=[pytest.mark.gpu, needs_gpu]),
    ],
)
def test_two_forwards_before_one_backward_give_the_plain_gradients(strategy, device, tmp_path):
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, rank, tmp_path / "store", strategy, device], cwd=ROOT, env=env
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(timeout=180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    run_rank(*sys.argv[1:])
