"""Quantised checkpoints, adapters, images, and what someone who knows a model would say about a job on it."""

import json
from pathlib import Path

import pytest

from ckptlaunch import InputError, Job, make_plan
from ckptlaunch.models.catalogue import CATALOGUE, catalogue_name
from tests.support.commands import cli

VISION = {"model": "Qwen3-VL-8B-Instruct", "gpu_type": "h100-80gb"}


def stored_as(method):
    config = CATALOGUE[catalogue_name("llama-3.2-1b")] | {"quantization_config": {"quant_method": method}}
    Path("config.json").write_text(json.dumps(config))
    return "."


def warnings_of(**job):
    return " ".join(make_plan(Job(**job)).warnings)


@pytest.mark.parametrize("method", ["mxfp4", "fp8", "compressed-tensors"])
def test_a_checkpoint_that_is_dequantised_trains_in_every_mode_but_qlora(here, method):
    model = stored_as(method)
    assert [make_plan(Job(model=model, mode=mode)).verdict for mode in ("full", "lora")] == ["fits", "fits"]
    with pytest.raises(InputError, match="Use --mode lora"):
        make_plan(Job(model=model, mode="qlora"))


def test_a_comparison_leaves_out_the_modes_that_a_checkpoint_does_not_allow(here):
    result = cli("compare", "--json", "--model", stored_as("fp8"))
    assert [plan["job"]["mode"] for plan in json.loads(result.stdout)] == ["full", "lora"]
    assert "qlora is left out" in result.stderr
    assert cli("compare", "--model", ".", "--mode", "qlora", "--gpus", "1,2").exit_code == 2


def test_a_format_that_is_not_dequantised_is_refused_or_unknown(here):
    for mode in ("full", "lora", "qlora"):
        with pytest.raises(InputError, match=r"Name a 16-bit checkpoint of the model\.$"):
            make_plan(Job(model=stored_as("fbgemm_fp8"), mode=mode))
    assert make_plan(Job(model=stored_as("hqq"), mode="lora")).not_understood == ("hqq",)
    with pytest.raises(InputError, match="use --mode lora"):
        make_plan(Job(model=stored_as("hqq"), mode="full"))


@pytest.mark.parametrize("model", ["GLM-4.5-Air", "Qwen3-Next-80B-A3B-Instruct", "Qwen3-30B-A3B"])
def test_default_adapters_on_fused_experts_have_no_dropout(model):
    job = {"model": model, "gpus": 8, "gpu_type": "h200"}
    assert make_plan(Job(**job)).job.lora_dropout == 0
    with pytest.raises(InputError, match="no DoRA for fused experts"):
        make_plan(Job(**job, lora_dora=True))


def test_default_targets_leave_out_the_layers_that_peft_refuses():
    job = {"model": "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "gpus": 8, "gpu_type": "h200"}
    plan = make_plan(Job(**job))
    assert plan.shape.refused_targets
    assert set(plan.job.lora_targets) == set(plan.shape.linear_names) - set(plan.shape.refused_targets)
    with pytest.raises(InputError, match="Use --lora-targets"):
        make_plan(Job(**job, lora_targets=list(plan.shape.refused_targets)))


def test_a_classifiers_checkpoint_is_charged_its_own_head(here):
    head = {"architectures": ["Qwen3ForSequenceClassification"], "id2label": dict(enumerate("abcdefg"))}
    Path("config.json").write_text(json.dumps(CATALOGUE[catalogue_name("Qwen3-0.6B")] | head))
    plan, as_a_generator = (make_plan(Job(model=".", micro_batch=1, task=task)) for task in (None, "sft"))
    assert (plan.job.task, plan.job.labels, as_a_generator.job.labels) == ("classify", 7, None)
    assert plan.memory.phases["loss"] < as_a_generator.memory.phases["loss"]


def test_adapters_without_master_weights_are_16_bit():
    usual, half = (make_plan(Job(model="1b", master_weights=each)) for each in (None, False))
    assert (usual.job.adapter_dtype, half.job.adapter_dtype, half.job.master_weights) == (None, "bf16", False)
    assert half.memory.parts["optimizer"] == pytest.approx(usual.memory.parts["optimizer"] / 2, rel=0.01)
    with pytest.raises(InputError, match="cannot unscale"):
        make_plan(Job(model="1b", adapter_dtype="fp16", mixed_precision="fp16", strategy="single"))


def test_the_tower_is_trained_where_the_mode_or_the_targets_reach_it():
    assert make_plan(Job(**VISION)).job.train_vision
    assert not make_plan(Job(**VISION, lora_targets="q_proj")).job.train_vision
    assert make_plan(Job(**VISION, mode="full", gpus=8)).job.train_vision


def test_images_must_fit_in_the_sample():
    plan = make_plan(Job(**VISION, images=2, image_pixels=1024 * 1024, seq_len=4096))
    assert any("1,048,576 pixels: 1,024 tokens" in note for note in plan.notes)
    with pytest.raises(InputError, match=r"take 4,096 tokens, which count within seq_len \(2,048\)"):
        make_plan(Job(**VISION, images=4, image_pixels=1024 * 1024))
    assert any("the most that seq_len holds" in note for note in make_plan(Job(**VISION, images=4)).notes)
    with pytest.raises(InputError, match="no vision tower"):
        make_plan(Job(model="1b", images=1))


def test_a_shorter_length_is_suggested_only_down_to_the_images():
    job = VISION | {"gpu_memory": "24GiB", "host_memory": "32GiB", "images": 1, "image_pixels": 512 * 512}
    plan = make_plan(Job(**job, seq_len="512k"))
    [length] = [each.change["seq_len"] for each in plan.suggestions if "seq_len" in each.change]
    assert make_plan(Job(**job, seq_len=length)).verdict == "fits"
    assert make_plan(Job(**job, seq_len=length + 64)).verdict != "fits"


@pytest.mark.parametrize(
    ("job", "repair", "words"),
    [
        ({"model": "gemma-3-1b-it", "gpu_type": "t4"}, {"gpu_type": "l4"}, "overflows in fp16"),
        ({"model": "Qwen3-0.6B", "seq_len": "128k"}, {"seq_len": 40960}, "end at 40,960"),
        ({"model": "llama-3.2-1b", "lora_modules_to_save": "embed_tokens"}, {"model": "8b"}, "untied copy"),
        ({"model": "Qwen3.5-0.8B", "kernels": "none"}, {"kernels": "hub"}, "slow fallback"),
        (VISION, {"images": 1}, "text alone"),
    ],
)
def test_what_an_expert_would_add(job, repair, words):
    assert words in warnings_of(**job)
    assert words not in warnings_of(**job | repair)


def test_a_reference_model_is_not_called_a_teacher():
    shown = cli("plan", "--model", "1b", "--task", "dpo", "--mode", "full").stdout
    assert "F reference" in shown
    assert "teacher" not in shown


def test_a_long_row_of_a_table_wraps_under_itself():
    shown = cli("plan", "--model", "gemma-3-4b-it", "--gpu-type", "t4").stdout
    rows = shown.partition("why not\n")[2].partition("\n\n")[0].splitlines()
    assert len(rows) > 4
    assert all(row.startswith("  ") for row in rows)


def test_the_whole_catalogue_is_listed():
    shown = cli("models").stdout
    assert [name for name in CATALOGUE if name not in shown] == []
