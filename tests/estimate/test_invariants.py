"""What must hold for any job, and the terms that no measured run or trace covers."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptlaunch import Job, make_plan
from ckptlaunch.estimate.margin import HOST_SLACK
from tests.support.commands import GIB
from tests.support.drawn_jobs import pinned_jobs

PINNED = {
    "gpu_type": "a100-80gb",
    "micro_batch": 1,
    "grad_accum": 1,
    "activation_checkpointing": "full",
    "offload": [],
}


def memory(**keys):
    return make_plan(Job(**{"model": "8b", "strategy": "single"} | PINNED | keys)).memory


@settings(max_examples=120)
@given(pinned_jobs(), st.integers(1, 3000), st.integers(1, 3))
def test_parts_sum_to_the_peak_and_more_tokens_never_need_less(keys, longer, larger):
    base = make_plan(Job(**keys, gpu_memory="4096GiB")).memory
    assert sum(base.parts.values()) == base.peak_allocated_bytes == base.phases[base.peak_phase]
    assert min(base.parts.values()) > 0
    assert base.required_bytes >= max(base.phases.values())
    for more in ({"seq_len": keys["seq_len"] + longer}, {"micro_batch": keys["micro_batch"] + larger}):
        grown = make_plan(Job(**keys | more, gpu_memory="4096GiB")).memory
        assert grown.peak_allocated_bytes >= base.peak_allocated_bytes
        assert grown.required_bytes >= base.required_bytes
        assert grown.host_bytes >= base.host_bytes


def test_activation_offload_leaves_two_checkpoints_and_the_last_input():
    kept, moved = memory(seq_len=8192), memory(seq_len=8192, offload=["activations"])
    checkpoint = 8192 * 4096 * 2
    assert kept.phases["loss"] - moved.phases["loss"] == pytest.approx((32 - 3) * checkpoint, abs=checkpoint)
    on_host = moved.host_phases["training"] - kept.host_phases["training"]
    assert on_host == pytest.approx((1 + HOST_SLACK) * 31 * checkpoint)


@pytest.mark.parametrize(
    ("strategy", "offload"), [("zero2", ["optimizer"]), ("fsdp", ["optimizer", "params"])]
)
def test_offloaded_state_is_counted_on_the_host(strategy, offload):
    job = {"mode": "full", "gpus": 8, "strategy": strategy}
    moved = memory(**job, offload=offload)
    assert "optimizer" in memory(**job).parts
    assert "optimizer" not in moved.parts
    assert moved.host_phases["training"] >= 16 * 8.03e9  # master weights, gradients and two moments


def test_a_quantised_model_larger_than_one_card_loads_on_the_host():
    job = {"model": "70b", "mode": "qlora", "gpus": 4, "strategy": "fsdp"}
    small, large = memory(**job, gpu_type="rtx-4090"), memory(**job)
    assert (small.loads_on_host, large.loads_on_host) == (True, False)
    assert small.phases["load"] < 20 * GIB < 35 * GIB < large.phases["load"]
    assert small.host_phases["load"] > 35 * GIB > large.host_phases["load"]


def test_a_large_evaluation_batch_can_be_what_does_not_fit():
    assert memory(seq_len=4096).fits
    evaluated = memory(seq_len=4096, eval_batch=16)
    assert not evaluated.fits
    assert max(evaluated.phases, key=evaluated.phases.get) == "evaluation"
    assert memory(eval_batch=0).phases["evaluation"] == 0


def test_saving_under_fsdp_gathers_on_one_host():
    assert memory(mode="full", gpus=16, strategy="fsdp").host_phases["save"] > 8 * 8.03e9  # both moments


def test_dpo_holds_two_sequences_and_in_full_mode_a_reference():
    pair = memory(task="dpo")
    assert pair.phases["backward"] == pytest.approx(
        memory(micro_batch=2, padded=False).phases["backward"], rel=0.001
    )
    assert "teacher" not in pair.parts
    assert memory(task="dpo", mode="full", dtype="bf16").parts["teacher"] == 2 * 8_030_261_248


def test_a_reference_that_is_not_resharded_stays_whole():
    job = {"task": "dpo", "mode": "full", "gpus": 8}
    kept, resharded = (memory(**job, strategy=name).parts["teacher"] for name in ("fsdp-grad-op", "fsdp"))
    assert kept - resharded == 2 * 8_030_261_248


def test_bitsandbytes_leaves_fused_experts_alone():
    job = {"model": "Mixtral-8x7B-v0.1", "mode": "qlora", "lora_targets": ["q_proj"]}
    assert memory(**job).parts["weights"] > 80 * GIB
    assert memory(**job, versions={"transformers": "4.48.1"}).parts["weights"] < 24 * GIB


@pytest.mark.parametrize(
    ("optimizer", "bytes_each"),
    [
        ("adamw_torch", 8),
        ("adamw_bnb_8bit", 2.03 + (8 - 2.03) * 128_256 * 2048 / 1_235_814_400),  # the embedding's are fp32
        ("paged_adamw_8bit", 0),
        ("sgd", 0),
    ],
)
def test_optimizer_state(optimizer, bytes_each):
    state = memory(model="1b", mode="full", dtype="fp32", optimizer=optimizer).parts.get("optimizer", 0)
    assert state == pytest.approx(bytes_each * 1_235_814_400, rel=0.002)


def test_a_gptq_checkpoint_is_read_from_its_config(tmp_path):
    config = {"model_type": "llama", "hidden_size": 1024, "intermediate_size": 1024, "num_attention_heads": 8}
    config |= {"num_hidden_layers": 64, "vocab_size": 8}
    weights = {}
    for bits in (4, 8):
        quantisation = {"quant_method": "gptq", "bits": bits, "group_size": 128}
        (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": quantisation}))
        plan = make_plan(Job(model=str(tmp_path), strategy="single", **PINNED))
        assert (plan.job.mode, plan.job.quant) == ("qlora", "gptq")
        weights[bits] = plan.memory.parts["weights"]
    assert weights[8] - weights[4] == 64 * 7 * 1024 * (1024 + 8) // 2  # the weights and a zero point a group
