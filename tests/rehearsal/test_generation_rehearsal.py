"""A trainer that generates is rehearsed at its longest prompt and its whole completion, with the cache."""

import pytest

from ckptlaunch.libraries.versions import installed_has
from tests.support import trl_tasks
from tests.support.commands import plan_json
from tests.support.rehearsing import rehearsed, write_config

SPLIT = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 64}
slow = pytest.mark.slow


@pytest.fixture
def script(here):
    """Makes the words of TRL's script for a task. The models have real widths, four layers and no weights."""
    trl_tasks.make_models(here)
    for name in ("policy", "teacher", "scorer"):
        (here / name / "model.safetensors").unlink()
        llama = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
        write_config(here / name, "Qwen/Qwen2.5-0.5B", num_hidden_layers=4, pad_token_id=0, **llama)

    def words(task, **more):
        trl_tasks.script_file(task)
        trl_tasks.write_data(here, task, prompt_lengths=[5, 9, 300, 12], rows=256)
        settings = {"bf16": True, "dtype": "bfloat16", "max_completion_length": 2000, **SPLIT} | more
        return [
            "-m",
            f"trl.scripts.{trl_tasks.SCRIPT_OF_TASK[task]}",
            *trl_tasks.arguments(task, here, **settings),
        ]

    return words


@pytest.mark.parametrize(
    ("task", "strategy", "more"),
    [
        ("grpo", "ddp", {"use_peft": True, "beta": 0.1}),
        pytest.param("rloo", "fsdp", {"reward_model_name_or_path": "scorer"}, marks=slow),
        pytest.param("distill", "fsdp", {"use_peft": True}, marks=slow),
    ],
)
def test_the_traced_phases_are_the_formulas(script, task, strategy, more):
    job = ("--gpus", 2, "--gpu-type", "h100", "--strategy", strategy, "--seq-len", 2400, "--micro-batch", 1)
    words = script(task, **more)
    formula = plan_json(*job, *words)["memory"]["phases"]
    report = rehearsed(*job, *words)
    assert (report["job"]["seq_len"], report["job"]["generation_batch"], report["verdict"]) == (
        2400,
        128,
        "fits",
    )
    traced = report["memory"]["phases"]
    assert traced["generation"] != formula["generation"], "it was not traced"
    if installed_has("trl_fused_head"):
        assert traced == pytest.approx(formula, rel=0.03)
    else:  # the formula is that of the older releases that hold the most logits
        assert [phase for phase in traced if traced[phase] > 1.03 * formula[phase]] == []


@slow
def test_the_longest_prompt_is_read_from_the_data_even_with_vllm(script):
    plan = plan_json("--gpu-type", "h100", *script("grpo", use_vllm=True))
    assert (plan["job"]["seq_len"], plan["job"]["vllm"], plan["verdict"]) == (300 + 2000, "colocate", "fits")
    assert plan["job"]["vllm_memory"] > 0.3
