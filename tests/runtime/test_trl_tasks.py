"""TRL's own scripts for GRPO, RLOO, KTO and distillation train under `run` as they do under plain accelerate."""

import json
import subprocess

import pytest
import torch
from safetensors.torch import load_file

from tests.support import trl_tasks
from tests.support.launching import Launch, Run, torchrun_environment

STEPS = 3
OWN_SPLIT = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
SETTINGS = {
    # It generates twice a step, and trains on each completion twice.
    "grpo": {"num_generations": 4, "beta": 0.1, "steps_per_generation": 2, "num_iterations": 2},
    "rloo": {"num_generations": 2},
    "kto": {"max_length": 32},
    "distill": {},
}
LEANER = ("--activation-checkpointing", "full", "--offload", "activations")
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return trl_tasks.make_models(tmp_path_factory.mktemp("models"))


def script(task, models, folder, **more):
    trl_tasks.script_file(task)
    trl_tasks.write_data(folder, task, prompt_lengths=[5, 9, 12], rows=48)
    settings = {"max_steps": STEPS, "learning_rate": 1e-3, "save_strategy": "steps", "save_steps": STEPS}
    if task != "kto":
        settings["max_completion_length"] = 8
    if task == "rloo":
        settings["reward_model_name_or_path"] = models / "scorer"
    flags = trl_tasks.arguments(task, models, **settings | OWN_SPLIT | SETTINGS[task] | more)
    return ["-m", f"trl.scripts.{trl_tasks.SCRIPT_OF_TASK[task]}", *flags]


def with_plain_accelerate(configs, words, folder):
    """The launcher gets the same config files, and the script its own arguments and nothing else."""
    command = ["accelerate", "launch", "--config_file", configs / "accelerate.yaml"]
    if (configs / "deepspeed.json").exists():
        command += ["--deepspeed_config_file", configs / "deepspeed.json"]
    command += ["-m", "ckptlaunch.runtime.cpu", *words]
    done = subprocess.run(command, cwd=folder, env=torchrun_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]


def logged(folder, name):
    state = json.loads((folder / "out" / f"checkpoint-{STEPS}" / "trainer_state.json").read_text())
    return [entry[name] for entry in state["log_history"] if name in entry]


def update(folder, models):
    before, after = (load_file(each / "model.safetensors") for each in (models / "policy", folder / "out"))
    return torch.cat([(after[name] - before[name]).flatten() for name in sorted(before)])


def assert_trained_alike(ours, plain, task, models):
    reward = {"kto": "rewards/chosen", "distill": "entropy"}.get(task, "reward")
    for name in (reward, "loss", "grad_norm"):
        assert logged(ours, name) and logged(ours, name) == pytest.approx(
            logged(plain, name), rel=1e-3, abs=1e-5
        )
    expected = update(plain, models)
    assert expected.abs().mean() > 1e-4
    assert (update(ours, models) - expected).abs().mean() < 0.01 * expected.abs().mean()


@slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero3"])
@pytest.mark.parametrize("task", SETTINGS)
def test_the_rewards_losses_and_weights_are_those_of_plain_accelerate(task, strategy, models, tmp_path):
    ours, plain = tmp_path / "ours", tmp_path / "plain"
    job = ("--gpus", 2, "--strategy", strategy, "--seq-len", 32, *LEANER)
    if task != "kto":  # whose loss depends on the split
        job += ("--micro-batch", 4)
    run = Run(ours, *job, *script(task, models, ours))
    with_plain_accelerate(ours / "run", script(task, models, plain), plain)

    assert_trained_alike(ours, plain, task, models)
    assert run.each_rank("strategy") == [strategy] * 2
    assert run.each_rank("global_batch") == [16] * 2
    assert "differs from the plan" not in run.said
    assert run.each_rank("micro_batch") == [2 if task == "kto" else 4] * 2


def test_checkpointing_and_offload_survive_generation(models, tmp_path):
    """Every step offloads one block's input for each of its rows, though TRL switches its own off to generate."""
    (tmp_path / "full_length.yaml").write_text(json.dumps({"generation_kwargs": {"min_new_tokens": 8}}))
    words = script("grpo", models, tmp_path, pad_to_multiple_of=16, config="full_length.yaml")
    run = Run(tmp_path, "--gpus", 1, "--seq-len", 40, *LEANER, *words)
    rows, tokens, hidden_bytes = 8, 16 + 16, 64 * 4
    assert run.each_rank("offloaded_bytes")[0] >= STEPS * rows * tokens * hidden_bytes
    assert run.each_rank("checkpointed_blocks") == [2]


@slow
def test_a_loss_that_depends_on_the_split_keeps_the_scripts(models, tmp_path):
    run = Run(tmp_path, "--gpus", 1, "--seq-len", 32, *script("grpo", models, tmp_path, loss_type="bnpo"))
    assert run.each_rank("micro_batch") == [2]


@slow
def test_flags_reach_the_trainer_and_a_longer_prompt_is_noticed(models, tmp_path):
    flags = ("--completion-len", 4, "--seq-len", 10, "--num-generations", 2, "--generation-batch", 16)
    words = script("grpo", models, tmp_path, num_iterations=1)
    run = Run(tmp_path, "--gpus", 1, *flags, *words)
    args = torch.load(tmp_path / "out" / "training_args.bin", weights_only=False)
    assert (args.max_completion_length, args.num_generations, args.generation_batch_size) == (4, 2, 16)
    assert max(logged(tmp_path, "completions/max_length")) == 4
    assert "seq_len is 16, not 10" in run.said


# A reward module, which TRL's script imports. It makes one pass without gradients run out of memory.
OUT_OF_MEMORY = """
import os, pathlib, traceback, torch
from torch.nn import Embedding

embed = Embedding.forward

def failing_once(layer, ids):
    callers = [frame.name for frame in traceback.extract_stack()]
    if os.environ["FAILS_IN"] in callers and not pathlib.Path("failed").exists():
        pathlib.Path("failed").touch()
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
    return embed(layer, ids)

if not pathlib.Path("failed").exists():
    Embedding.forward = failing_once
"""


@slow
@pytest.mark.parametrize(
    ("fails_in", "exit_code", "said"),
    [
        ("generate", 1, "a smaller micro-batch would not help"),
        ("_get_per_token_logps_and_entropies", 0, "micro_batch 4 → 2"),
    ],
    ids=["generation", "log_probabilities"],
)
def test_the_phase_that_ran_out_of_memory_decides_the_retry(fails_in, exit_code, said, models, tmp_path):
    words = script("grpo", models, tmp_path)
    (tmp_path / "rewards.py").write_text((tmp_path / "rewards.py").read_text() + OUT_OF_MEMORY)
    job = ("--gpus", 1, "--seq-len", 32, "--micro-batch", 4, "--retries", 1)
    run = Launch(tmp_path, *job, *words, variables={"FAILS_IN": fails_in}).ends_with(exit_code)
    assert said in run.said
