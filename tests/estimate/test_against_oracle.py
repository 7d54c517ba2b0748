"""The formula stays within 2% of the real code's live tensors, over seeded draws of models and jobs."""

import pytest

from ckptlaunch import Job, make_plan
from ckptlaunch.models import families
from tests.oracle.draws import FAMILIES, draw_jobs
from tests.oracle.verdicts import formula, oracle

EVERY = list(FAMILIES)
TILEABLE = ["llama", "qwen3", "gemma2", "phi3", "gpt2", "gpt_neox", "olmo2", "granite"]
# Long enough, and light enough in all else, that the code under test makes the peak.
LONG = {"seq_len": 2048, "attention": "sdpa", "padded": False, "optimizer": "sgd", "grad_accum": 1}
CHUNKED = LONG | {"loss": "fused", "activation_checkpointing": "full"}
RING = CHUNKED | {"context_parallel": 4, "mixed_precision": "bf16", "seq_len": 4096}
GATHERS = {"parallelism_config": {"parallelism_config_cp_comm_strategy": "allgather"}}
QLORA = {"mode": "qlora", "dtype": "bf16", "real": True}


def assert_close(jobs, folder, real=False, tolerance=0.02, ranks=(0,)):
    misses = []
    for job, *of_ranks in zip(jobs, *(oracle(jobs, folder, real, rank=rank) for rank in ranks), strict=True):
        traced = max(of_ranks, key=lambda result: result["peak"])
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


@pytest.mark.slow
def test_the_chunked_loss_tiles_and_ring_attention_alone_and_together(tmp_path):
    def draw(seed, strategy, **pins):
        return draw_jobs(seed, tmp_path, ["llama"], [strategy], **pins)

    jobs = [
        *draw(1, "fsdp", **CHUNKED, mode="lora", lora_dropout=0),
        *draw(2, "single", **CHUNKED, mode="full", dtype="bf16"),
        *draw(3, "single", **LONG, mode="full", mlp_tiles=4),
        *draw(4, "fsdp", **RING | {"loss": "plain"}, mode="full"),
        *draw(5, "fsdp", **RING, mode="full", mlp_tiles=2),
    ]
    assert_close(jobs, tmp_path, ranks=[1])  # a rank inside a ring takes both kinds of turn


@pytest.mark.slow
def test_the_chunked_loss_and_tiles_in_other_families(tmp_path):
    jobs = draw_jobs(2, tmp_path, TILEABLE, ["single", "fsdp"], **LONG, loss="fused", mlp_tiles=2)
    assert_close(jobs + draw_jobs(1, tmp_path, TILEABLE[1:4], ["fsdp", "single"], **CHUNKED), tmp_path)


@pytest.mark.slow
def test_the_fullest_rank_of_a_ring(tmp_path):
    def draw(seed, families, strategy="fsdp", **pins):
        return draw_jobs(seed, tmp_path, families, [strategy], gpus=8, **RING | pins)

    jobs = draw(4, ["qwen3", "qwen3_moe"], context_parallel=2) + draw(5, ["olmo2", "phi3"], mlp_tiles=4)
    jobs += draw(6, ["llama"], "fsdp-hybrid", nodes=2, context_parallel=2)
    jobs += draw(7, ["qwen2"], mlp_tiles=8, accelerate=GATHERS)
    assert_close(jobs, tmp_path, ranks=[0, 3])


@pytest.mark.slow
def test_dora_16_bit_training_classifiers_and_a_16_bit_loss(tmp_path):
    def draw(seed, strategies=("single", "fsdp"), **pins):
        return draw_jobs(seed, tmp_path, EVERY[:2], strategies, **pins)

    jobs = draw(3, mode="lora", lora_dora=True, lora_dropout=0) + draw(
        4, mode="lora", lora_dora=True, lora_dropout=0.1
    )
    jobs += draw(3, mode="lora", adapter_dtype="bf16", dtype="bf16", mixed_precision="bf16")
    jobs += draw(4, ["fsdp"], mode="full", master_weights=False, dtype="bf16", mixed_precision="bf16")
    jobs += draw(5, loss="half", trainer="custom", keep_logits=True, seq_len=1024, mixed_precision="bf16")
    assert_close(jobs + draw(6, task="classify", labels=500), tmp_path)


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
    jobs += draw_jobs(3, tmp_path, EVERY[:2], ["single"], lora_dora=True, mixed_precision="bf16", **QLORA)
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
