"""What reaches a script's command line."""

import shlex

from tests.support.commands import cli, plan_json, refusal
from tests.support.paths import EXAMPLE

TRL = ("-m", "trl.scripts.sft")
MODEL = ("--model_name_or_path", "Qwen/Qwen3-0.6B")


def script_command(*arguments):
    """What follows the run folder in the printed command."""
    result = cli("run", "--dry-run", "--out", "run", *arguments)
    assert result.exit_code == 0, result.output
    words = shlex.split(result.stdout.splitlines()[-1])
    return " ".join(words[words.index("ckptlaunch.runtime") + 2 :])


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
