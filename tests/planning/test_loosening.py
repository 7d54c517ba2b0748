"""A job that fits still fits when a pin is taken out, a demand is dropped, or the machine grows."""

import random

import pytest

from ckptlaunch import InputError, Job, make_plan
from ckptlaunch.common.units import GIB

PINS = {
    "strategy": ["fsdp", "fsdp-grad-op", "zero2", "zero3", "ddp"],
    "backend": ["fsdp", "deepspeed"],
    "micro_batch": [1, 2],
    "grad_accum": [1, 2],
    "activation_checkpointing": ["none", "full", 5],
    "offload": [(), ("activations",), ("optimizer",), ("activations", "optimizer", "params")],
    "sync_each_batch": [True, False],
    "loss": ["plain", "fused"],
    "mlp_tiles": [1, 2],
    "context_parallel": [1, 2],
    "checkpoint_format": ["full", "sharded"],
}


def drawn_job(seed):
    """A job on a card that is little larger than its leanest setup needs."""
    draw = random.Random(seed)
    gpus = draw.choice([1, 2, 4])
    job = {
        "model": draw.choice(["1b", "Qwen2.5-0.5B", "pythia-160m"]),
        "mode": draw.choice(["full", "full", "lora", "qlora"]),
        "seq_len": draw.choice([256, 2048, 16384]),
        "gpus": gpus,
        "global_batch": gpus * draw.choice([2, 4]),
        "gpu_type": draw.choice(["t4", "rtx-4090", "h100-80gb"]),
        "host_memory": gpus * draw.choice([6, 12, 64]) * GIB,
    }
    pins = {key: draw.choice(PINS[key]) for key in draw.sample(sorted(PINS), draw.choice([0, 1, 2, 3]))}
    try:
        leanest = make_plan(Job(**job | pins, gpu_memory=GIB // 2)).memory.required_bytes
    except InputError:  # the pins contradict each other
        return None
    job |= pins | {"gpu_memory": int(leanest * draw.choice([1.001, 1.06, 1.3]))}
    plan = make_plan(Job(**job))
    return job if plan.fits and not any("may not work" in line for line in plan.warnings) else None


def loosened(job):
    yield from ({key: None} for key in PINS if key in job)
    yield {"master_weights": False}
    yield {"headroom": 0}
    yield {"seq_len": job["seq_len"] // 2}
    yield {"gpu_memory": job["gpu_memory"] + GIB}
    yield {"host_memory": 2 * job["host_memory"]}


@pytest.mark.parametrize(
    "seeds", [range(6), pytest.param(range(6, 70), marks=pytest.mark.slow)], ids=["some", "many"]
)
def test_loosening_a_setting_never_stops_a_job_from_fitting(seeds):
    jobs = list(filter(None, map(drawn_job, seeds)))
    assert len(jobs) > len(seeds) / 3
    for job in jobs:
        for change in loosened(job):
            if "master_weights" in change and job.keys() & {"strategy", "backend"}:
                continue  # those decide the matter, and the pair may be a contradiction
            assert make_plan(Job(**job | change)).fits, (job, change)


def test_training_in_16_bits_keeps_its_shards_so():
    job = {"model": "Qwen3-32B", "mode": "full", "gpus": 8, "gpu_type": "h100-80gb", "offload": ()}
    plan = make_plan(Job(**job, master_weights=False))
    assert (plan.verdict, plan.job.backend, plan.job.master_weights) == ("fits", "fsdp", False)
    assert plan.memory.parts["optimizer"] == pytest.approx(2 * 2 * plan.shape.parameters / 8, rel=0.01)


def test_master_weights_stay_where_the_job_cannot_run_without_them():
    plan = make_plan(Job(model="1b", mode="full", gpus=4, gpu_type="t4", master_weights=False))
    assert (plan.fits, plan.job.master_weights) == (True, True)
    assert any(note.startswith("master_weights: false → true") for note in plan.notes)
