"""Where a value comes from, what reaches a script's command line, and how a plan reads."""

import json
import os
import shlex
import subprocess
import sys

import pytest
from helpers import EXAMPLE, SCRIPTS, cli, plan_json, refusal

TRL = ("-m", "trl.scripts.sft")
MODEL = ("--model_name_or_path", "Qwen/Qwen3-0.6B")


def picked(plan, *keys):
    return [(plan["job"][key], plan["sources"][key]) for key in keys]


def script_command(*arguments):
    """What follows the run folder in the printed command."""
    result = cli("run", "--dry-run", "--out", "run", *arguments)
    assert result.exit_code == 0, result.output
    words = shlex.split(result.stdout.splitlines()[-1])
    return " ".join(words[words.index("ckptlaunch.runtime") + 2 :])


def test_each_source_beats_the_next(here):
    (here / "ckptlaunch.yaml").write_text("gpus: 2\nlora_alpha: 4\n")
    plan = plan_json("--preset", "qwen3-8b-lora-1x48gb", "--gpus", 4, *TRL, "--max_length", 512, "--use_peft")
    assert picked(plan, "gpus", "lora_alpha", "seq_len", "dtype", "mixed_precision", "attention", "strategy")[
        :-1
    ] == [
        (4, "flag"),
        (4, "job file"),
        (512, "script"),
        ("bf16", "preset"),
        ("bf16", "script default"),
        ("sdpa", "default"),
    ]
    assert plan["sources"]["strategy"] == "planner"
    assert plan["sources"].keys() == plan["job"].keys()


def test_a_trl_script_describes_itself(here):
    (here / "sft.yaml").write_text(
        "model_name_or_path: Qwen/Qwen3-0.6B\nuse_peft: true\nload_in_4bit: true\nlora_r: 4\nmax_length: 99\n"
    )
    job = plan_json(
        "--gpus", 2, *TRL, "--config", "sft.yaml", "--lora_r", 8, "--lora_target_modules", "q_proj", "v_proj"
    )["job"]
    expected = {
        "mode": "qlora",
        "lora_rank": 8,
        "seq_len": 99,
        "lora_targets": ["q_proj", "v_proj"],
        "loss": "fused",
    }
    assert job | expected | {"dtype": "fp32", "double_quant": False, "global_batch": 16} == job


def test_the_global_batch_is_kept_and_split_anew_only_where_that_is_safe():
    batch = (*MODEL, "--per_device_train_batch_size", 16, "--gradient_accumulation_steps", 3)

    def split(*words):
        job = plan_json("--gpus", 2, "--gpu-type", "rtx-4090", *words, *batch)["job"]
        assert job["global_batch"] == 96
        return job["micro_batch"], job["grad_accum"]

    assert split(*TRL)[0] < 16
    assert split("--keep-script-settings", *TRL) == (16, 3)
    assert split("-m", "trl.scripts.kto") == (16, 3)


def test_a_flag_changes_the_script_and_says_so(here):
    command = script_command(
        "--seq-len", 256, "--mode", "qlora", "--lora-rank", 4, *TRL, *MODEL, "--max_length", 512
    )
    assert "--max_length 512" not in command
    assert all(
        flag in command
        for flag in ("--max_length 256", "--use_peft true", "--load_in_4bit true", "--lora_r 4")
    )
    assert "seq_len: 512 → 256" in plan_json("--seq-len", 256, *TRL, *MODEL, "--max_length", 512)["reasons"]


def test_a_job_file_fills_in_the_script_but_never_contradicts_it(here):
    (here / "ckptlaunch.yaml").write_text(
        "model: Qwen/Qwen3-0.6B\nmode: lora\nseq_len: 32\nglobal_batch: 4\n"
    )
    assert script_command(EXAMPLE) == f"{EXAMPLE} --model_name_or_path Qwen/Qwen3-0.6B --max_length 32"
    assert "job file says seq_len: 32, but the script sets 16" in refusal("run", EXAMPLE, "--max_length", 16)
    assert "job file says global_batch: 4, but the script sets 2" in refusal(
        "run", EXAMPLE, "--per_device_train_batch_size", 2
    )


def test_a_preset_runs_a_trl_script(here):
    command = script_command("--preset", "llama-3.1-8b-qlora-1x24gb", *TRL, "--dataset_name", "data")
    wanted = (
        "--model_name_or_path meta-llama/Llama-3.1-8B-Instruct",
        "--dtype bfloat16",
        "--lora_target_modules all-linear",
    )
    assert all(flag in command for flag in (*wanted, "--load_in_4bit true", "--dataset_name data"))


def test_a_size_cannot_stand_in_for_a_model_that_the_script_loads(here):
    assert "is a size" in refusal("run", "--model", "135m", *TRL, *MODEL)


def test_a_hand_written_loop_is_sharded_only_when_pinned():
    words = ("--model", "8b", "--mode", "full", "--seq-len", 512, "--gpus", 8, SCRIPTS / "loop.py")
    plan = plan_json(*words)
    assert (plan["job"]["strategy"], plan["job"]["micro_batch"], plan["fits"]) == ("ddp", 4, False)
    assert {"strategy": "fsdp"} in [suggestion["change"] for suggestion in plan["suggestions"]]
    assert plan_json("--strategy", "zero3", *words)["job"]["deepspeed"] == {"gradient_clipping": 0.5}


def test_what_is_not_launched(here, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "--gpu-type cpu" in refusal("run", "--gpu-type", "h100", *TRL, *MODEL)
    too_large = cli("run", "--host-memory", "2GiB", *TRL, *MODEL)
    assert too_large.exit_code == 1
    assert "--ignore-fit" in too_large.stderr
    assert list(here.iterdir()) == []
    assert cli("run", "--dry-run", "--ignore-fit", "--host-memory", "2GiB", *TRL, *MODEL).exit_code == 0
    assert "pin --strategy" in refusal("plan", "-m", "trl.scripts.grpo", *MODEL, "--use_vllm")
    assert (
        plan_json("--strategy", "ddp", "--gpus", 2, "-m", "trl.scripts.grpo", *MODEL, "--use_vllm")["fits"]
        is None
    )


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
@pytest.mark.parametrize(
    "job",
    [("--model", "70b", "--gpus", "8", "--mode", "qlora"), ("--model", "70b", "--host-memory", "16GiB")],
)
def test_a_plan_reads_well_in_a_pipe(job, encoding):
    command = [sys.executable, "-m", "ckptlaunch", "plan", *job]
    done = subprocess.run(
        command, capture_output=True, encoding=encoding, env=os.environ | {"PYTHONIOENCODING": encoding}
    )
    lines = done.stdout.splitlines()
    assert lines[0].startswith("Fits" if done.returncode == 0 else "Does not fit")
    assert max(map(len, lines)) <= 80
    assert len(lines) <= 45
    assert not any(mark in done.stdout for mark in "\x1b?")
    assert any(line.startswith("  |") and line.count("|") == 2 for line in lines)
    assert "Next:" in lines


def test_the_next_command_after_a_miss_fits(here):
    command = (
        cli("plan", "--model", "70b", "--host-memory", "16GiB")
        .stdout.partition("Next:")[2]
        .replace("\\\n", "")
    )
    assert json.loads(cli(*shlex.split(command)[1:], "--json").stdout)["fits"] is True


def test_help_starts_with_the_everyday_options():
    text = cli("plan", "--help").stdout
    assert (
        text.index("ckptlaunch plan --model")
        < text.index("--gpu-type VALUE")
        < text.index("What to train")
        < text.index("--strategy")
    )


def test_run_applies_the_rules_of_check_before_it_launches(here):
    job = ("run", "--dry-run", "--gpus", 2, "--strategy", "zero2")
    assert cli(*job, *TRL, *MODEL).exit_code == 0
    removed = cli(*job, *TRL, *MODEL, "--evaluation_strategy", "steps")
    assert (removed.exit_code, "eval_strategy" in removed.output) == (1, True)
    assert cli(*job, "--ignore-check", *TRL, *MODEL, "--evaluation_strategy", "steps").exit_code == 0
    misspelt = cli(*job, "--deepspeed", "{zero_optimization: {overlap_com: true}}", *TRL, *MODEL)
    assert (misspelt.exit_code, "overlap_comm" in misspelt.output) == (1, True)


def test_a_scripts_own_conventions_do_not_stop_the_plan(here):
    (here / "train.py").write_text(
        "from transformers import Trainer\nTrainer()\n"
        "parser.add_argument('--block_size', default=-1)\nparser.add_argument('--optim', default='adamw')\n"
    )
    job = ("--model", "135m", "--mode", "full", "--seq-len", 64, "train.py")
    command = script_command(*job, "--block_size", 32, "data.jsonl", "-o", "out")
    assert command == "train.py data.jsonl -o out --block_size 64"
    (here / "args.json").write_text("{}")
    assert "Set block_size to 64 in that file" in refusal("run", "--dry-run", *job, "args.json")
