"""A traced model is estimated as well as one with a formula, and its adapters are PEFT's."""

import itertools
import json
import random

import peft
import pytest
import torch

from ckptlaunch import Job, make_plan
from ckptlaunch.estimate.traced_profiles import slow_kernels
from ckptlaunch.models import resolve
from ckptlaunch.models.catalogue import CATALOGUE, catalogue_name
from ckptlaunch.models.resolve import find_model
from ckptlaunch.models.trace_protocol import parabola
from ckptlaunch.weightless.fake import config_from, meta_model
from tests.support.commands import cli, refusal
from tests.support.tiny_families import changed, write_config

ROOMY = {"gpu_type": "h100", "gpu_memory": "4000GiB", "gpus": 8, "grad_accum": 2, "offload": []}
PINNED = ROOMY | {"strategy": "ddp", "micro_batch": 1, "activation_checkpointing": "full"}
CHOICES = {
    "mode": ("full", "lora", "qlora"),
    "strategy": ("ddp", "fsdp", "zero3"),
    "activation_checkpointing": ("none", "full", 5),
    "attention": ("sdpa", "flash", "eager"),
    "loss": ("plain", "fused"),
    "kernels": ("hub", "none"),
    "micro_batch": (1, 3),
    "seq_len": (500, 4096, 32768),
    "lora_rank": (8, 128),
    "mlp_tiles": (1, 4),
}


def drawn_jobs(model, count):
    rng = random.Random(0)
    for _ in range(count):
        job = ROOMY | {key: rng.choice(values) for key, values in CHOICES.items()}
        has_dense_mlp = find_model(model).can_tile_mlp
        yield job | {"model": model, "lora_dropout": 0, "mlp_tiles": job["mlp_tiles"] if has_dense_mlp else 1}


@pytest.mark.parametrize("model", ["Llama-3.1-8B", "Qwen3-30B-A3B"])
def test_a_forced_trace_gives_the_formulas_memory_and_speed(model, monkeypatch):
    jobs = list(drawn_jobs(model, 24))
    by_formula = [make_plan(Job(**job)) for job in jobs]
    monkeypatch.setattr(resolve, "known_shape", lambda *_: None)
    errors = []
    for job, formula in zip(jobs, by_formula, strict=True):
        traced = make_plan(Job(**job))
        assert traced.shape.is_traced
        assert traced.trainable_parameters == formula.trainable_parameters, job
        memory = traced.memory.peak_allocated_bytes / formula.memory.peak_allocated_bytes - 1
        speed = traced.estimate.speed.step_seconds / formula.estimate.speed.step_seconds - 1
        assert abs(memory) <= 0.02, job
        assert abs(speed) <= 0.1, job
        errors.append((abs(memory), abs(speed)))
    print("worst memory {:.2%}, worst speed {:.2%}".format(*map(max, zip(*errors, strict=True))))


def trained_by_peft(config, plan):
    job = plan.job
    is_one_word = job.lora_targets == ("all-linear",) or "*" in job.lora_targets[0]
    targets = job.lora_targets[0] if is_one_word else list(job.lora_targets)
    adapters = peft.LoraConfig(r=job.lora_rank, target_modules=targets, use_dora=job.lora_dora)
    with torch.device("meta"):
        model = peft.get_peft_model(meta_model(config_from(config), torch.bfloat16, "sdpa"), adapters)
    return model.get_nb_trainable_parameters()[0]


@pytest.mark.parametrize(
    ("model", "keys"),
    [
        ("GLM-4.5-Air", {}),
        ("GLM-4.7-Flash", {"lora_targets": ["gate_proj", "up_proj", "o_proj"], "lora_rank": 4}),
        ("GLM-4.5-Air", {"lora_targets": [r".*shared_experts\.down_proj"]}),  # which PEFT widens
        ("Qwen3-VL-2B", {"lora_targets": [r".*language_model.*\.(q|v)_proj"]}),
        ("Qwen3-VL-2B", {"lora_targets": ["qkv", "merger.linear_fc1"], "lora_dora": True}),
        ("Llama-4-Scout-17B-16E", {}),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B", {}),
    ],
)
def test_adapters_go_where_peft_puts_them(model, keys):
    plan = make_plan(Job(model=model, **keys, **PINNED))
    assert plan.trainable_parameters == trained_by_peft(changed(model), plan)


@pytest.mark.slow
def test_every_real_config_plans_in_each_mode_with_the_true_counts(third_party_files):
    compared = set()
    for path in sorted((third_party_files / "models").glob("*/config.json")):
        config = json.loads(path.read_text())
        shape = find_model(str(path))
        stored = shape.quantization
        modes = ("full", "lora", "qlora")
        if stored:
            modes = ("qlora",) if stored.stays_packed else ("full", "lora")
        plans = {mode: make_plan(Job(model=str(path), mode=mode, seq_len=1024, **PINNED)) for mode in modes}
        if config["model_type"] == "kimi_k2":
            config["model_type"] = "deepseek_v3"
        adapted = [plan for mode, plan in plans.items() if mode != "full"]
        if shape.is_traced or shape.model_type not in compared:  # building a large model takes seconds
            compared.add(shape.model_type)
            trained = trained_by_peft(config, adapted[0])
            assert [plan.trainable_parameters for plan in adapted] == [trained] * len(adapted), path
        assert "full" not in plans or plans["full"].trainable_parameters == shape.parameters, path
        if name := catalogue_name(path.parent.name.replace("--", "/")):
            assert find_model(name).parameters == shape.parameters, path
            in_catalogue = make_plan(Job(**{**adapted[0].job.given(), "model": name}))
            peaks = [plan.memory.peak_allocated_bytes for plan in (in_catalogue, adapted[0])]
            assert peaks[0] == pytest.approx(peaks[1], rel=0.001), path


def test_a_fused_loss_is_charged_no_whole_logits():
    plain, fused = (
        make_plan(Job(model="Qwen3.5-9B", seq_len="32k", loss=loss, **PINNED)).memory
        for loss in ("plain", "fused")
    )
    logits = 32768 * 248320 * 4
    assert plain.phases["loss"] - fused.phases["loss"] > 2 * logits


@pytest.mark.parametrize(
    ("model", "package"), [("Qwen3.5-9B", "flash-linear-attention"), ("granite-4.0-h-tiny", "mamba-ssm")]
)
def test_the_slow_fallback_is_counted_and_named(model, package):
    job = PINNED | {"model": model, "seq_len": "8k", "activation_checkpointing": "none"}
    fast, slow = (make_plan(Job(**job, kernels=kernels)) for kernels in ("hub", "none"))
    assert slow_kernels(fast.spec, fast.shape) == ()
    assert package in slow_kernels(slow.spec, slow.shape)
    assert package in " ".join(slow.warnings)
    assert slow.memory.phases["forward"] > 1.15 * fast.memory.phases["forward"]
    assert slow.estimate.speed.step_seconds > 1.15 * fast.estimate.speed.step_seconds


@pytest.mark.parametrize("model", ["Qwen3-VL-8B", "gemma-3-12b-it", "Mistral-Small-3.1-24B-2503"])
def test_images_cost_memory_and_time_and_a_frozen_tower_less(model):
    job = PINNED | {"model": model, "seq_len": "8k", "activation_checkpointing": "none"}
    pictured = {"images": 2, "image_pixels": 896 * 896}
    plans = [make_plan(Job(**job, **keys)) for keys in ({}, pictured | {"train_vision": False}, pictured)]
    for less, more in itertools.pairwise(plans):
        assert less.memory.peak_allocated_bytes < more.memory.peak_allocated_bytes
        assert less.estimate.speed.step_seconds < more.estimate.speed.step_seconds
    assert plans[1].trainable_parameters < plans[2].trainable_parameters


@pytest.mark.parametrize(
    ("model", "pixels", "tokens"),
    [
        ("Qwen2.5-VL-7B", 448 * 448, 256),
        ("Qwen3-VL-8B", 512 * 512 + 1, 257),
        ("gemma-3-4b-it", 4000 * 3000, 256),
        ("Llama-4-Scout-17B-16E", 672 * 672, 5 * 144),
    ],
)
def test_the_tokens_of_an_image(model, pixels, tokens):
    assert find_model(model).vision.tokens(pixels) == tokens


def test_the_processors_settings_limit_the_size_of_an_image(here):
    write_config(here, CATALOGUE["Qwen/Qwen3-VL-8B-Instruct"])
    assert find_model(".").vision.largest_pixels(images=2, seq_len=8192) == 4096 * 32 * 32
    settings = {"merge_size": 2, "size": {"longest_edge": 1_000_000}}
    (here / "preprocessor_config.json").write_text(json.dumps(settings))
    assert find_model(".").vision.largest_pixels(images=2, seq_len=8192) == 1_000_000


def test_layers_that_a_4_bit_checkpoint_skips_are_counted_in_16_bits(here):
    def weights(*skipped):
        settings = {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "llm_int8_skip_modules": list(skipped),
        }
        write_config(here, CATALOGUE["Qwen/Qwen3-8B"] | {"quantization_config": settings})
        return make_plan(Job(model=".", mode="qlora", **PINNED)).memory.parts["weights"]

    one_mlp = 3 * 4096 * 12288
    more = weights("lm_head", "model.layers.1.mlp") - weights("lm_head")  # and not layers 10 to 19
    assert more == one_mlp * (2 - 1 / 2 - 4 / 64)  # 16 bits, less 4 and the scale of each 64


@pytest.mark.slow
def test_a_looped_model_keeps_activations_for_each_run_of_its_blocks(here):
    def activations(cycles):
        write_config(here, {"model_type": "hrm_text", "H_cycles": cycles})
        job = PINNED | {"activation_checkpointing": "none", "loss": "plain"}
        return make_plan(Job(model=".", **job)).memory.parts["activations"]

    assert activations(4) == pytest.approx(2 * activations(2), rel=0.05)


def test_a_figure_that_grows_ever_more_slowly_is_continued_in_a_straight_line():
    assert parabola([7 + 5 * n + 3 * n * n for n in (1, 2, 3)]) == (7, 5, 3)
    assert parabola([10, 18, 20]) == (14, 2, 0)


def test_a_trace_shows_its_progress_and_a_failure_its_cause(here):
    config = changed("Qwen3-VL-2B", text={"num_hidden_layers": 2})
    write_config(here, config)
    assert "the blocks, with frozen 16-bit weights under autocast" in cli("plan", "--model", ".").stderr
    write_config(here, changed("SmolLM3-3B", text={"num_key_value_heads": 4, "hidden_act": "no-such"}))
    message = refusal("plan", "--model", ".")
    assert "KeyError: 'no-such', at modeling_smollm3.py:" in message
    assert "Upgrade" not in message
