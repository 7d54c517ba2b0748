"""The formula stays within 2% of the real code's live tensors, over seeded draws of models and jobs."""

import pytest

from ckptlaunch import Job, make_plan
from ckptlaunch.models import families
from tests.oracle.draws import FAMILIES, draw_jobs
from tests.oracle.verdicts import formula, oracle

EVERY = list(FAMILIES)
QLORA = {"mode": "qlora", "dtype": "bf16", "real": True}


def assert_close(jobs, folder, real=False, tolerance=0.02):
    misses = []
    for job, traced in zip(jobs, oracle(jobs, folder, real), strict=True):
        error = formula(job) / traced["peak"] - 1
        if abs(error) > tolerance:
            misses.append(f"{error:+.1%} for {job}; the largest tensors were {traced['largest']}")
    assert not misses, "\n\n".join(misses)


def test_every_family_with_a_decoder_of_its_own_is_drawn():
    assert set(FAMILIES) == set(families.FAMILIES) - {*families.VISION_FAMILIES, "kimi_k2"}


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (21, 22))])
def test_every_family_on_one_gpu_and_under_fsdp2(tmp_path, seed):
    strategies = ["single", "fsdp", "single", "fsdp-grad-op"]
    assert_close(draw_jobs(seed, tmp_path, EVERY, strategies[seed % 2 :]), tmp_path)


def test_hybrid_sharding(tmp_path):
    assert_close(draw_jobs(14, tmp_path, EVERY[:2], ["fsdp-hybrid"], nodes=2), tmp_path)


def test_a_reference_is_sharded_as_trl_shards_it(tmp_path):
    """Under hybrid sharding each node holds a whole copy of it, as of the trained model."""
    pins = {"task": "dpo", "mode": "full", "gpus": 8, "nodes": 4, "attention": "sdpa", "real": True}
    jobs = draw_jobs(15, tmp_path, EVERY[:2], ["fsdp", "fsdp-hybrid"], **pins)
    for job, held in zip(jobs, oracle(jobs, tmp_path, module="tests.oracle.references"), strict=True):
        assert make_plan(Job(**job)).memory.parts["teacher"] == pytest.approx(held["peak"], rel=0.02), job


@pytest.mark.slow
def test_ddp_fsdp1_and_bitsandbytes_on_real_ranks(tmp_path):
    jobs = draw_jobs(5, tmp_path, EVERY[:3], ["ddp"], real=True)
    jobs += draw_jobs(3, tmp_path, EVERY[:4], ["fsdp", "fsdp-grad-op"], real=True, fsdp_version=1)
    jobs += draw_jobs(6, tmp_path, EVERY[:3], ["single", "fsdp", "ddp"], **QLORA)
    jobs += draw_jobs(7, tmp_path, EVERY[:1], ["single"], kbit_upcast=True, double_quant=False, **QLORA)
    jobs += draw_jobs(7, tmp_path, EVERY[:1], ["single"], quant="int8", **QLORA)
    assert_close(jobs, tmp_path, real=True)


@pytest.mark.slow
def test_zero_on_real_ranks(tmp_path):
    assert_close(
        draw_jobs(8, tmp_path, EVERY[:9], ["zero1", "zero2", "zero3"], real=True), tmp_path, real=True
    )


@pytest.mark.slow
def test_tasks_losses_and_optimizers(tmp_path):
    def draw(seed, **pins):
        return draw_jobs(seed, tmp_path, EVERY[:2], ["single"], **pins)

    jobs = draw(10, optimizer="adafactor", mode="full") + draw(10, task="reward") + draw(12, keep_logits=True)
    jobs += draw(16, mode="lora", kbit_upcast=True, dtype="bf16")
    jobs += [job | {"teacher": job["model"]} for job in draw(11, task="distill")]
    assert_close(jobs + draw(13, trainer="trl", loss="fused"), tmp_path)
