"""Flags are read in any spelling, and bad ones are refused with their cause."""

import json

import pytest

from tests.support.commands import cli, plan_json, refusal


def test_bad_options(here):
    assert "Did you mean --gpus?" in refusal("plan", "--gpsu", 2)
    assert "Cannot read nowhere.yaml" in refusal("plan", "--job", "nowhere.yaml")
    assert "is a folder" in refusal("plan", "--job", ".")
    assert "holds no plan.json" in refusal("plan", "--plan", ".")
    assert "needs a value" in refusal("plan", "--model")
    assert "Did you mean llama-3.1-8b-qlora-1x24gb?" in refusal("plan", "--preset", "llama-3.1-8b-qlora-24gb")
    assert "No script" in refusal("run", "--model", "1b")
    assert "No module named" in refusal("run", "-m", "no.such.module")


def test_flags_in_any_spelling():
    flags = (
        "--model_name_or_path=1b",
        "--lora_r",
        8,
        "--max_length",
        "4k",
        "--attn-implementation",
        "flash_attention_2",
    )
    job = plan_json(
        *flags, "--keep-logits", "--no-padded", "--double_quant", "FALSE", "--gradient_checkpointing"
    )["job"]
    expected = {"lora_rank": 8, "seq_len": 4096, "attention": "flash", "keep_logits": True, "padded": False}
    assert job | expected | {"double_quant": False, "activation_checkpointing": "full"} == job


def test_repeated_lists_and_mappings_add_up():
    repeated = {
        "--env": ("A=1", "B=2,C=3", "TORCH_LOGS=a,b=c"),
        "--lora-targets": ("q_proj", "k_proj,v_proj"),
        "--deepspeed": ("{zero_optimization: {stage: 2}}", "{zero_optimization: {overlap_comm: false}}"),
    }
    words = [word for name, values in repeated.items() for value in values for word in (name, value)]
    job = plan_json("--model", "1b", *words)["job"]
    assert job["env"] == {"A": "1", "B": "2", "C": "3", "TORCH_LOGS": "a,b=c"}
    assert job["lora_targets"] == ["q_proj", "k_proj", "v_proj"]
    assert job["deepspeed"] == {"zero_optimization": {"stage": 2, "overlap_comm": False}}
    assert "--env A=1" in " ".join(cli("plan", "--model", "1b", *words).stdout.replace("\\", "").split())


@pytest.mark.parametrize("command", ["plan", "run", "rehearse", "check", "compare"])
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--seq-len 8 --max_length 16", "--seq-len is given twice, as '8' and as '16'"),
        ("--padded --no-padded", "--padded is given twice"),
        ("--no-padded=true", "takes no value"),
        ("--job a.yaml --job b.yaml", "--job is given twice"),
        ("--env A=1 --env A=2", "--env gives A two different values"),
        ("--env A=1,A=2", "A two different values"),
        ("--env {A:\t1,A:\t2}", "A is set twice"),
        ("--env A", "expected NAME=value"),
        ("--versions trl=1.0 --versions trl=1.1", "gives trl two different values"),
        ('--deepspeed {"a":{"b":1}} --deepspeed {"a":{"b":2}}', "gives a.b two different values"),
        ("--offload none --offload optimizer", "both as none and with names"),
    ],
)
def test_repeats_that_disagree_are_refused(here, command, words, message):
    last = [] if command == "compare" else ["train.py"]
    assert message in refusal(command, "--model", "1b", *words.split(" "), *last)


def test_a_commands_own_options_may_not_disagree(here):
    assert "--out is given twice" in refusal("plan", "--out", "a", "--out", "b")
    assert "--main-port is given twice" in refusal("run", "--main-port", 1, "--master-port", 2, "train.py")
    directives = ("--slurm-option", "time=1", "--slurm-option=--time=2")
    assert "time two different values" in refusal("plan", "--model", "1b", "--gpu-type", "t4", *directives)


def test_repeats_that_agree_are_one():
    job = plan_json("--model", "1b", "--seq-len", "4k", "--max_length", 4096, "--env=A=1", "--env=A=1")["job"]
    assert (job["seq_len"], job["env"]) == (4096, {"A": "1"})


def test_the_lists_of_compare_add_up():
    compared = cli("compare", "--json", "--model", "1b", "--gpus", "1,2", "--gpus", 4)
    assert [plan["job"]["gpus"] for plan in json.loads(compared.stdout)] == [1, 2, 4]
    assert "a list or one number" in refusal("compare", "--model", "1b", "--gpus", "1,024")


def test_slurm_mappings_add_up_and_a_scripts_are_its_own(here):
    (here / "train.py").write_text("from transformers import Trainer\nTrainer()\n")
    job = ("--model", "1b", "--mode", "full", "--seq-len", 8, "--gpu-type", "h100")
    mappings = ("--slurm", "{setup: [a], options: {time: 1.50}}", "--slurm={setup: [b]}")
    slurm = plan_json(*job, *mappings, "--slurm-setup", "c\td", "--slurm-option", "qos=x,y=z")["job"]["slurm"]
    assert slurm == {"setup": ["a", "b", "c\td"], "options": {"time": "1.50", "qos": "x,y=z"}}
    assert "train.py --slurm '{}'" in " ".join(
        cli("plan", *job, "train.py", "--slurm", "{}").stdout.replace("\\", "").split()
    )


@pytest.mark.parametrize(
    "value",
    [
        "a,b=c",
        "A=1,B=2",
        "a,b=c,D=e",
        "0,1",
        "a\tb",
        " a ",
        "a\nb\n",
        "",
        "say x,B=y",
        '{"a":1}',
        "é\xa0🔬",
        "1.50",
    ],
)
def test_a_variables_value_is_kept_as_written(here, value):
    assert plan_json("--model", "1b", "--env", f"X={value}", "--out", "out")["job"]["env"] == {"X": value}
    assert plan_json("--plan", "out")["job"]["env"] == {"X": value}


def test_one_env_that_sets_two_variables_says_so():
    assert "one --env sets A, B." in cli("plan", "--model", "1b", "--env", "A=0,1,B=2").stderr
    assert plan_json("--model", "1b", "--env", '{A: "1,B=2"}')["job"]["env"] == {"A": "1,B=2"}
