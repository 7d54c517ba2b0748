"""A setup that would train wrongly, or lose its checkpoints, is never chosen, and is refused or flagged when pinned."""

import json

import pytest
import yaml

from ckptlaunch import Job, make_plan, render_files
from ckptlaunch.models.catalogue import CATALOGUE, catalogue_name
from tests.support.commands import cli, plan_json, refusal


@pytest.mark.parametrize(
    ("layout", "dtype", "precision", "storage"),
    [
        ({"strategy": "fsdp"}, "fp32", "bf16", "bfloat16"),
        ({"strategy": "fsdp"}, "bf16", "fp16", "float16"),
        ({"strategy": "fsdp"}, "fp32", "no", "float32"),
        ({"strategy": "zero3"}, "fp32", "bf16", "bfloat16"),
        ({"strategy": "zero2"}, "fp32", "bf16", "bfloat16"),
        ({"strategy": "fsdp", "fsdp_version": 1}, "fp32", "bf16", "float32"),
    ],
)
def test_four_bit_weights_are_stored_in_a_dtype_that_nothing_casts(layout, dtype, precision, storage):
    job = Job(
        model="1b", mode="qlora", trainer="trl", gpus=2, dtype=dtype, mixed_precision=precision, **layout
    )
    arguments = yaml.safe_load(render_files(make_plan(job))["training_args.yaml"])
    assert arguments["bnb_4bit_quant_storage"] == storage


def test_an_optimizer_that_fsdp1_cannot_save_is_flagged_when_pinned():
    plan = plan_json("--model", "1b", "--gpus", 2, "--strategy", "fsdp", "--optimizer", "adamw_bnb_8bit")
    assert any("cannot checkpoint the state of adamw_bnb_8bit" in warning for warning in plan["warnings"])


OFFLOADED = ("--model", "Qwen/Qwen2.5-7B", "--mode", "full", "--gpus", 2, "--gpu-type", "rtx-4090")
OFFLOADED += ("--backend", "fsdp", "--fsdp-version", 1, "--offload", "optimizer,params")


def test_fsdp1_with_offload_never_syncs_on_every_pass():
    job = json.loads(cli("plan", "--json", *OFFLOADED, "--micro-batch", 1).stdout)["job"]
    assert job["grad_accum"] > 1
    assert job["sync_each_batch"] is False
    assert "only the last pass's gradients" in refusal("plan", *OFFLOADED, "--sync-each-batch")


def quantised_70b(folder, **storage):
    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4", **storage}
    config = CATALOGUE[catalogue_name("meta-llama/Llama-3.1-70B")] | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return ("--model", folder, "--gpus", 4, "--gpu-type", "rtx-4090", "--seq-len", 512)


@pytest.mark.parametrize(
    ("storage", "said"),
    [
        ({}, "stored as integers"),
        ({"bnb_4bit_quant_storage": "uint8"}, "stored as integers"),
        ({"bnb_4bit_quant_storage": "float32"}, "would cast them"),
    ],
)
def test_a_four_bit_checkpoint_is_not_sharded_against_its_storage(here, storage, said):
    job = quantised_70b(here, **storage)
    assert json.loads(cli("plan", "--json", *job).stdout)["fits"] is False
    for strategy in ("fsdp", "zero3"):
        assert said in refusal("plan", *job, "--strategy", strategy)


def test_one_that_is_stored_in_the_precision_of_the_run_is_sharded(here):
    plan = plan_json(*quantised_70b(here, bnb_4bit_quant_storage="bfloat16"))
    assert (plan["fits"], plan["job"]["strategy"]) == (True, "fsdp")


@pytest.mark.parametrize(
    ("stored", "mode", "strategy", "precision", "loaded"),
    [
        ("float32", "lora", "ddp", "no", "fp32"),
        ("float16", "lora", "ddp", "no", "fp16"),
        ("bfloat16", "lora", "ddp", "no", "bf16"),
        ("float32", "full", "zero2", "no", "fp32"),
        ("float32", "full", "fsdp", "bf16", "fp32"),
        ("bfloat16", "full", "fsdp", "bf16", "bf16"),
    ],
)
def test_the_planners_dtype_loses_no_precision(here, stored, mode, strategy, precision, loaded):
    config = CATALOGUE[catalogue_name("Qwen/Qwen3-8B")] | {"dtype": stored, "torch_dtype": stored}
    (here / "config.json").write_text(json.dumps(config))
    job = Job(
        model=str(here), mode=mode, gpus=8, gpu_type="h100", strategy=strategy, mixed_precision=precision
    )
    assert make_plan(job).job.dtype == loaded


@pytest.mark.parametrize(("peft", "is_listed"), [("0.19.1", False), ("0.20.0", True)])
def test_only_run_resumes_adapters_under_fsdp1(peft, is_listed):
    job = Job(model="1b", mode="lora", gpus=2, strategy="fsdp", fsdp_version=1, versions={"peft": peft})
    assert any("resuming adapters" in part for part in make_plan(job).to_dict()["run_only"]) is is_listed


def test_fp16_qlora_is_not_planned_where_an_old_trl_would_fail_at_step_1():
    job = ("--model", "1b", "--mode", "qlora", "--trainer", "trl", "--gpu-type", "t4", "--versions")
    assert "pip install -U trl" in refusal("plan", *job, "trl=1.17.1", "--strategy", "single")
    assert plan_json(*job, "trl=1.17.1")["job"]["backend"] == "deepspeed"
    assert plan_json(*job, "trl=1.20.0")["job"]["strategy"] == "single"


def most_host_gib(*flags):
    memory = json.loads(cli("plan", "--json", *flags).stdout)["memory"]
    return max(size for key, size in memory.items() if key.startswith("host_bytes")) / 2**30


def test_the_plan_shows_a_copy_of_fused_experts_for_each_rank():
    experts_gib = 48 * 128 * 3 * 2048 * 768 * 2 / 2**30
    job = ("--model", "Qwen/Qwen3-30B-A3B", "--mode", "lora", "--gpus", 8, "--gpu-type", "a100-40gb")
    assert most_host_gib(*job, "--strategy", "fsdp") > 8 * experts_gib


def test_the_plan_shows_the_rounding_of_pinned_shards():
    pinned_gib, moments_gib = 107.9, 56.7
    offloaded = {"strategy": "fsdp", "offload": ["optimizer", "params"]}
    plan = make_plan(Job(model="Qwen/Qwen2.5-7B", mode="full", gpus=2, gpu_type="rtx-4090", **offloaded))
    assert plan.memory.host_phases["training"] / 2**30 > pinned_gib + moments_gib
