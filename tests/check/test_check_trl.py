"""`check` tells a TRL recipe's task from its keys, and agrees with TRL about its batches."""

import re
from pathlib import Path

import pytest
import trl
import yaml

from ckptlaunch.libraries import trl_configs
from tests.check.check_cases import faults, findings, inline, report

pytestmark = pytest.mark.usefixtures("here")
SMALL = {"model_name_or_path": "smollm2-135m", "per_device_train_batch_size": 8}


def write(name="recipe.yaml", **keys):
    Path(name).write_text(yaml.safe_dump(keys))
    return name


@pytest.mark.parametrize(
    ("keys", "task", "length"),
    [
        ({"packing": True, "dataset_num_proc": 4, "max_length": 512, "temperature": 0.7}, "sft", 512),
        ({"beta": 0.1, "max_length": 768, "max_prompt_length": 256}, "dpo", 768),
        ({"loss_type": ["apo_zero"]}, "dpo", 1024),
        ({"gamma_beta_ratio": 0.5, "max_length": 640}, "dpo", 640),
        ({"undesirable_weight": 1.3, "beta": 0.1, "max_length": 384}, "kto", 384),
        ({"use_peft": True, "output_dir": "runs/Tiny-KTO"}, "kto", 1024),
        ({"use_peft": True, "output_dir": "runs/Tiny-Distill"}, "sft", 1024),
        ({"packing": True, "dataset_num_proc": 4, "output_dir": "before-dpo"}, "sft", 1024),
        ({"beta": 0.04, "max_prompt_length": 300, "max_completion_length": 700}, "grpo", 1000),
        ({"reward_funcs": ["accuracy"], "max_completion_length": 2048, "max_length": 64}, "grpo", 2560),
        ({"num_generations": 4, "normalize_advantages": True, "max_completion_length": 100}, "rloo", 612),
        ({"center_rewards_coefficient": 0.01, "max_length": 256}, "reward", 256),
        ({"teacher_model_name_or_path": "llama-3.2-1b", "max_completion_length": 128}, "distill", 640),
    ],
)
def test_a_recipe_is_planned_as_its_own_task_at_its_own_length(keys, task, length):
    job = report(write(**SMALL, **keys), "--gpus", 1, "--gpu-type", "h100-80gb")["plan"]["job"]
    assert (job["task"], job["trainer"], job["seq_len"]) == (task, "trl", length)


def test_a_named_task_wins_over_the_keys():
    assert report(write(**SMALL, beta=0.1), "--task", "kto")["plan"]["job"]["task"] == "kto"


@pytest.mark.parametrize("config", [trl.GRPOConfig, trl.RLOOConfig])
@pytest.mark.parametrize(
    "keys",
    [
        {"gradient_accumulation_steps": 3},
        {"gradient_accumulation_steps": 2},
        {"gradient_accumulation_steps": 2, "steps_per_generation": 6},
        {"gradient_accumulation_steps": 3, "steps_per_generation": 4},
        {"generation_batch_size": 12},
        {"generation_batch_size": 18},
        {"generation_batch_size": 8},
        {"generation_batch_size": 12, "steps_per_generation": 3},
        {"num_generations": 1},
        {"steps_per_generation": 3, "eval_strategy": "epoch"},
        {"steps_per_generation": 3, "eval_strategy": "epoch", "num_generations_eval": 2},
        {"steps_per_generation": 3, "eval_strategy": "epoch", "per_device_eval_batch_size": 6},
    ],
)
def test_a_batch_is_an_error_exactly_where_trl_refuses_it(config, keys):
    keys = {"per_device_train_batch_size": 4, "num_generations": 6, "bf16": False, **keys}
    task = config.__name__.removesuffix("Config").lower()
    if "trl-groups-do-not-divide" in faults(write(**keys), "--gpus", 1, "--task", task):
        with pytest.raises(ValueError, match="generation"):
            config(**keys)
    else:
        config(**keys)


def test_both_ways_out_of_an_undivided_batch_work():
    keys = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "num_generations": 8}
    old = (write(**keys), "--gpus", 7, "--versions", "trl=0.15.0")
    (fix,) = (found["fix"] for found in findings(*old) if found["severity"] == "error")
    assert fix == "Set per_device_train_batch_size to 8, or num_generations to 7."
    for name, value in re.findall(r"(\w+) to (\d+)", fix):
        write(**keys | {name: int(value)})
        assert "trl-groups-do-not-divide" not in faults(*old)


@pytest.mark.parametrize("version", ["0.15.0", "0.21.0", trl.__version__])
def test_no_fix_names_a_key_that_grpo_lacks(version):
    name = write(
        **SMALL, num_generations=4, max_seq_length=9000, max_lenght=3, packingg=True, vllm_mod="server"
    )
    fixes = " ".join(found["fix"] for found in findings(name, "--versions", f"trl={version}"))
    named = set(re.findall(r"\w+_\w+|packing", fixes)) & trl_configs.EVER_KNOWN
    assert "max_completion_length" in named
    assert [key for key in named if not trl_configs.GRPO.has(key, version)] == []


def test_trl_turns_bf16_on_only_from_the_release_that_did():
    Path("launch.yaml").write_text(
        inline("zero_stage: 3", "zero3_save_16bit_model: true", top="mixed_precision: bf16\n")
    )
    files = ("launch.yaml", write(torch_dtype="bfloat16", max_length=4096, per_device_train_batch_size=2))
    assert faults(*files, "--versions", "trl=0.21.0") == []
    assert "deepspeed-trainer-mismatch" in faults(*files, "--versions", "trl=0.18.0")


def test_an_old_grpo_in_fp32_with_a_reference_does_not_fit():
    keys = {"per_device_train_batch_size": 4, "num_generations": 4, "max_prompt_length": 2048}
    name = write(model_name_or_path="qwen3-4b", max_completion_length=1024, **keys)
    plan = report(name, "--gpus", 1, "--gpu-type", "a100-80gb", "--versions", "trl=0.17.0")["plan"]
    assert (plan["job"]["reference"], plan["job"]["mixed_precision"], plan["fits"]) == (
        "computed",
        "no",
        False,
    )
