"""Recipes of other frameworks are read with their own defaults, and answered in their own words."""

import json
from pathlib import Path

import pytest
import yaml

from ckptlaunch.check.checker import check_files
from ckptlaunch.check.own_words import change_text
from ckptlaunch.planning.request import Request
from tests.check.check_cases import faults, findings, report
from tests.support.commands import plan_json, refusal

pytestmark = pytest.mark.usefixtures("here")
H100 = ("--gpus", 1, "--gpu-type", "h100-80gb")
FACTORY = {"model_name_or_path": "llama-3.2-1b", "stage": "sft", "template": "llama3", "bf16": True}
AXOLOTL = {"base_model": "llama-3.2-1b", "datasets": [{"path": "mine"}], "flash_attention": True}
TRL = {"model_name_or_path": "llama-3.2-1b", "dtype": "bfloat16", "dataset_num_proc": 2}


def write(*parts, **keys):
    Path("recipe.yaml").write_text(yaml.safe_dump({k: v for part in (*parts, keys) for k, v in part.items()}))
    return "recipe.yaml"


# fmt: off
READINGS = [
    (FACTORY, {}, {"mode": "lora", "lora_rank": 8, "lora_alpha": 16, "lora_dropout": 0, "seq_len": 2048,
                   "micro_batch": 8, "activation_checkpointing": "full", "reentrant": True, "dtype": "bf16",
                   "lora_targets": ["all-linear"], "loss": "plain", "kernels": "none"}),
    (FACTORY, {"cutoff_len": 32768, "lora_target": "q_proj,v_proj", "flash_attn": "fa2"},
     {"seq_len": 32768, "lora_targets": ["q_proj", "v_proj"], "attention": "flash"}),
    (FACTORY, {"finetuning_type": "full", "disable_gradient_checkpointing": True},
     {"mode": "full", "dtype": "fp32", "activation_checkpointing": "none"}),
    (FACTORY, {"finetuning_type": "full", "pure_bf16": True}, {"dtype": "bf16", "master_weights": False}),
    (FACTORY, {"quantization_bit": 4}, {"mode": "qlora", "quant": "nf4", "double_quant": True}),
    (FACTORY, {"stage": "dpo", "enable_liger_kernel": True}, {"task": "dpo", "kernels": "liger"}),
    (FACTORY, {"stage": "kto", "per_device_train_batch_size": 1}, {"task": "kto", "micro_batch": 1}),
    (FACTORY, {"deepspeed": "examples/deepspeed/ds_z3_offload_config.json"},
     {"strategy": "zero3", "offload": ["optimizer", "params"]}),
    (FACTORY, {"model_name_or_path": "gemma-2-2b"}, {"attention": "eager"}),
    (FACTORY, {"model_name_or_path": "gemma-2-2b", "flash_attn": "fa2"}, {"attention": "flash"}),
    (FACTORY, {"model_name_or_path": "gemma-2-2b", "flash_attn": "sdpa"}, {"attention": "sdpa"}),
    (AXOLOTL, {"rl": "grpo", "micro_batch_size": 8, "trl": {"use_vllm": True, "vllm_mode": "colocate"},
               "vllm": {"gpu_memory_utilization": 0.6}}, {"vllm": "colocate", "vllm_memory": 0.6}),
    (AXOLOTL, {}, {"mode": "full", "seq_len": 512, "micro_batch": 1, "activation_checkpointing": "none",
                   "dtype": "bf16", "master_weights": False, "attention": "flash", "eval_batch": 0}),
    (AXOLOTL, {"micro_batch_size": 2, "batch_size": 16, "val_set_size": 0.1}, {"grad_accum": 8, "eval_batch": 2}),
    (AXOLOTL, {"adapter": "qlora", "load_in_4bit": True, "lora_r": 32, "lora_target_linear": True},
     {"mode": "qlora", "lora_rank": 32, "lora_targets": ["all-linear"], "lora_dropout": 0}),
    (AXOLOTL, {"adapter": "lora", "load_in_8bit": True, "rl": "dpo"}, {"quant": "int8", "task": "dpo"}),
    (AXOLOTL, {"rl": "grpo", "micro_batch_size": 4, "trl": {"num_generations": 4, "max_completion_length": 128}},
     {"task": "grpo", "seq_len": 640, "num_generations": 4}),
    (AXOLOTL, {"plugins": ["axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin"]}, {"loss": "fused"}),
    (AXOLOTL, {"fsdp_config": {"fsdp_offload_params": True, "activation_checkpointing": True}},
     {"strategy": "fsdp", "fsdp_version": 2, "offload": ["optimizer", "params"], "activation_checkpointing": "full"}),
]
# fmt: on


@pytest.mark.parametrize(("base", "keys", "expected"), READINGS)
def test_a_recipe_is_read_with_its_frameworks_defaults(base, keys, expected):
    job = report(write(base, keys), *H100)["plan"]["job"]
    assert {key: job[key] for key in expected} == expected


@pytest.mark.parametrize("words", [("cutoff_len=8192",), ("--cutoff_len", "8192")])
def test_arguments_change_a_recipe_as_its_framework_takes_them(words):
    assert report(write(FACTORY, cutoff_len=512), *H100, "--", *words)["plan"]["job"]["seq_len"] == 8192


def test_axolotls_automatic_precision_follows_the_card():
    answer = report(write(AXOLOTL, flash_attention=False, adapter="lora"), "--gpu-type", "t4")
    assert (answer["plan"]["job"]["mixed_precision"], answer["plan"]["job"]["dtype"]) == ("fp16", "fp16")
    assert "needs-newer-gpu" not in [found["rule"] for found in answer["findings"]]


@pytest.mark.parametrize(
    ("base", "keys", "name"),
    [
        (FACTORY, {"use_unsloth": True}, "use_unsloth"),
        (FACTORY, {"finetuning_type": "freeze"}, "finetuning_type"),
        (FACTORY, {"cutoff_len": "long"}, "cutoff_len"),
        (FACTORY, {"a_key_of_a_later_release": 3}, "a_key_of_a_later_release"),
        (AXOLOTL, {"activation_offloading": True}, "activation_offloading"),
        (AXOLOTL, {"optimizer": "muon_8bit"}, "optimizer"),
        (AXOLOTL, {"plugins": ["my.Plugin"]}, "plugins"),
        (AXOLOTL, {"sample_packing": True}, "sample_packing"),
        (AXOLOTL, {"flash_attention": False}, "fp32_embeddings"),
    ],
)
def test_what_is_not_counted_makes_the_verdict_unknown(base, keys, name):
    plan = report(write(base, keys), *H100)["plan"]
    assert (plan["verdict"], plan["not_understood"]) == ("unknown", [name])


@pytest.mark.parametrize(("keys", "padded"), [({}, True), ({"pad_to_sequence_len": False}, False)])
def test_axolotl_pads_even_a_lone_sample(keys, padded):
    name = write(AXOLOTL, micro_batch_size=1, **keys)
    assert report(name, *H100)["plan"]["job"]["padded"] is padded


def test_what_is_switched_off_is_no_doubt():
    name = write(AXOLOTL, activation_offloading=False, lora_model_dir=None, wandb_project="mine")
    assert report(name, *H100)["plan"]["verdict"] == "fits"


@pytest.mark.parametrize(
    ("base", "keys", "hardware", "changed"),
    [
        (AXOLOTL, {"sequence_len": 8192, "micro_batch_size": 8}, H100, "micro_batch_size"),
        (AXOLOTL, {"sequence_len": 8192, "micro_batch_size": 8, "batch_size": 8}, H100, "micro_batch_size"),
        (TRL, {"max_length": 16384, "gradient_checkpointing": False}, H100, "per_device_train_batch_size"),
        (
            FACTORY,
            {"model_name_or_path": "qwen3-8b", "finetuning_type": "full", "per_device_train_batch_size": 1},
            ("--gpus", 8, "--gpu-type", "a100-40gb"),
            "deepspeed",
        ),
    ],
)
def test_the_advice_is_in_the_recipes_keys_and_makes_it_fit(base, keys, hardware, changed):
    before = report(write(base, keys), *hardware)
    changes = before["recipe"]["changes"]
    (fix,) = (found["fix"] for found in before["findings"] if found["rule"] == "does-not-fit")
    assert changed in changes
    assert all(f"`{key}: {json.dumps(value).strip(chr(34))}`" in fix for key, value in changes.items())
    after = plan_json("--job", write(base, keys, changes), *hardware)
    assert (before["plan"]["fits"], after["fits"]) == (False, True)
    assert after["job"]["global_batch"] == before["plan"]["job"]["global_batch"]
    assert not [warning for warning in after["warnings"] if "refuses" in warning]


def test_the_advice_brings_no_fault_of_its_own():
    """ZeRO-3 would have room on paper, but it cannot shard 8-bit weights."""
    keys = {"rl": "dpo", "adapter": "lora", "load_in_8bit": True, "lora_target_linear": True, "lora_r": 32}
    name = write(AXOLOTL, keys, sequence_len=4096, micro_batch_size=2, gradient_checkpointing=True)
    answer = report(name, "--gpu-type", "rtx-4090")
    assert answer["plan"]["fits"] is False
    assert "zero3" not in answer["recipe"]["changes"].get("deepspeed", "")


def test_axolotl_does_not_have_ddp_search_for_unused_weights():
    keys = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
    for searches in (None, True):
        name = write(AXOLOTL, keys, adapter="lora", ddp_find_unused_parameters=searches)
        rules = [found["rule"] for found in findings(name, "--gpus", 8)]
        assert ("reentrant-checkpoint-ddp" in rules) == bool(searches)


@pytest.mark.parametrize(
    ("base", "keys", "change", "text"),
    [
        (AXOLOTL, {"rl": "grpo"}, {"completion_len": 64}, "set `trl.max_completion_length: 64`"),
        (TRL, {"beta": 0.1}, {"reference": "precomputed"}, "set `precompute_ref_log_probs: true`"),
        (FACTORY, {"stage": "dpo"}, {"reference": "precomputed"}, None),
    ],
)
def test_a_change_names_only_keys_that_the_framework_has(base, keys, change, text):
    (launch,) = check_files([Path(write(base, keys))], [], Request()).launches
    assert change_text(launch, change) == text


def test_a_launchers_config_is_not_taken_for_a_job():
    name = write(distributed_type="FSDP", num_processes=8)
    assert "is an accelerate config, which does not say what to train" in refusal("plan", "--job", name)


def test_a_finding_names_the_recipes_key_and_line():
    Path("recipe.yaml").write_text("base_model: smollm2-135m\nsequence_len: 16384\nmicro_batch_size: none\n")
    found = {each["rule"]: (each["line"], each["message"]) for each in findings("recipe.yaml", *H100)}
    assert found["longer-than-positions"][0] == 2
    assert "and sequence_len is 16,384" in found["longer-than-positions"][1]
    assert found["invalid-argument"] == (3, "micro_batch_size is 'none', which the Trainer refuses.")


def test_a_shorter_grpo_sample_is_a_shorter_completion():
    name = write(TRL, num_generations=8, max_completion_length=30000)
    (launch,) = check_files([Path(name)], [], Request()).launches
    assert change_text(launch, {"seq_len": 4608}) == "set `max_completion_length: 4096`"
    assert change_text(launch, {"seq_len": 256}) is None  # the prompt alone is longer


def test_a_recipe_with_no_hardware_is_told_the_least_that_it_needs():
    keys = {"model_name_or_path": "qwen3-8b", "finetuning_type": "full", "per_device_train_batch_size": 1}
    name = write(FACTORY, keys, deepspeed="ds_z3_config.json")
    assert faults(name) == []
    plan = plan_json("--job", name)
    gpus = plan["job"]["gpus"]
    (note,) = (found["message"] for found in findings(name) if found["rule"] == "least-hardware-needed")
    assert f"fits on {gpus} × a100-80gb" in note
    assert plan["verdict"] == "fits"
    assert report(name, "--gpus", gpus // 2, "--gpu-type", "a100-80gb")["plan"]["verdict"] != "fits"


def test_a_recipe_is_read_even_where_its_model_is_not_found():
    job = report(write(FACTORY, model_name_or_path="./gone", cutoff_len=4096))["recipe"]["job"]
    assert job == {
        "model": "./gone",
        "task": "sft",
        "mode": "lora",
        "seq_len": 4096,
        "micro_batch": 8,
        "grad_accum": 1,
    }


def test_a_checkpoint_that_is_dequantised_can_be_trained_in_full():
    assert report(write(TRL, model_name_or_path="gpt-oss-20b"))["plan"]["job"]["mode"] == "full"


@pytest.mark.parametrize(
    "words",
    [
        ("run", "axolotl", "train", "recipe.yaml"),
        ("run", "accelerate", "launch", "-m", "axolotl.cli.train", "recipe.yaml"),
        ("run", "--job", "recipe.yaml", "train.py"),
        ("run", "recipe.yaml"),
        ("run", "train.py", "recipe.yaml"),
        ("rehearse", "axolotl", "train", "recipe.yaml"),
    ],
)
def test_another_frameworks_trainer_is_not_launched(words):
    write(AXOLOTL)
    Path("train.py").write_text("from axolotl.cli.train import do_cli\n")
    assert "start it with `axolotl train recipe.yaml`" in refusal(*words)


def test_no_files_are_written_for_another_framework():
    assert "which axolotl does not read" in refusal("plan", "--job", write(AXOLOTL), "--out", "out")
    assert not Path("out").exists()


def test_a_job_file_with_a_mistake_is_not_taken_for_a_recipe():
    name = write(model="7b", learning_rate=0.1, output_dir="out", logging_steps=1, save_steps=5, seed=1)
    assert "learning_rate" in refusal("plan", "--job", name)


@pytest.mark.slow
def test_every_published_recipe_gives_its_own_job(third_party_files):
    """With a small stand-in for each model. The only errors are arguments that the libraries have dropped."""
    paths = [path for path in (third_party_files / "recipes").glob("*.y*ml") if "zero3" not in path.name]
    assert len(paths) > 50
    for path in paths:
        own = yaml.safe_load(path.read_text())
        answer = report(path, "--model", "1b")
        job = answer["plan"]["job"]
        lengths = [
            own[key] for key in ("cutoff_len", "sequence_len", "max_length", "max_seq_length") if key in own
        ]
        completion = own.get("trl", own).get("max_completion_length", 0)
        assert job["seq_len"] == (lengths or [own.get("max_prompt_length")])[0] + completion, path.name
        assert job["micro_batch"] == own.get("micro_batch_size", own.get("per_device_train_batch_size")), (
            path.name
        )
        has_adapters = own.get("adapter") or own.get("use_peft") or own.get("finetuning_type") == "lora"
        assert (job["mode"] != "full") == bool(has_adapters), path.name
        for word, task in {"grpo": "grpo", "dpo": "dpo", "gdpo": "grpo", "kto": "kto", "sft": "sft"}.items():
            if word in path.stem.replace("_", "-").split("-"):
                assert job["task"] == task, path.name
        errors = {found["rule"] for found in answer["findings"] if found["severity"] == "error"}
        assert errors <= {"removed-trainer-argument"}, path.name
