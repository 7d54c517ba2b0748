"""The GPU benchmark's training loop: exercised on CPU, and held against the estimate where there is a card."""

import json

import gpu_memory
import pytest
import torch

from ckptlaunch import Job, make_plan


def test_every_benchmark_job_plans_and_its_loop_runs(tiny):
    assert all(make_plan(Job(**gpu_memory.BASE | keys, gpu_type="h100")).fits for keys in gpu_memory.JOBS)
    config = json.loads((tiny / "model" / "config.json").read_text())
    for keys in ({"mode": "full", "padded": True}, {"mode": "qlora", "offload": ["activations"]}):
        plan = make_plan(
            Job(**gpu_memory.BASE | keys | {"model": str(tiny / "model"), "seq_len": 16, "gpu_type": "h100"})
        )
        assert gpu_memory.train(plan, config, "cpu") > 0


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("keys", gpu_memory.JOBS[:4])
def test_the_estimate_matches_this_gpu(keys):
    plan = make_plan(Job(**gpu_memory.BASE | keys))
    if not plan.fits:
        pytest.skip("this card is too small")
    gpu_memory.group_queries_only_for_flash()
    measured = gpu_memory.measure("test", plan)["peak_allocated_bytes"]
    assert plan.memory.peak_allocated_bytes == pytest.approx(measured, rel=0.05)
