"""What a script's source and arguments say about its job."""

import json
import math
import os
from pathlib import Path

import pytest

from ckptlaunch import Job, make_plan
from ckptlaunch.launch.script_flags import script_words
from ckptlaunch.libraries.script import read_script
from ckptlaunch.libraries.trainer_table import evaluates
from ckptlaunch.planning.request import Request
from tests.support.commands import cli, plan_json, refusal

TRL = ("-m", "trl.scripts.sft")
JOB = ("--model", "Qwen/Qwen3-0.6B", "--mode", "full", "--seq-len", 64)
TRAINER = "from transformers import HfArgumentParser, Trainer\nHfArgumentParser()\nTrainer()\n"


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


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("attn_implementation", "flex_attention"),
        ("block_size", "-1"),
        ("max_length", "1.000"),
        ("dtype", "float8"),
        ("bf16", "maybe"),
        ("use_vllm", "colocate"),
        ("torch_compile", "max-autotune"),
    ],
)
def test_a_value_that_cannot_be_read_is_unknown(here, name, value):
    Path("train.py").write_text(TRAINER)
    plan = plan_json(*JOB, "train.py", f"--{name}", value)
    assert (plan["verdict"], plan["not_understood"]) == ("unknown", [name])


def test_an_unreadable_switch_for_evaluation_counts_as_on():
    assert evaluates({"do_eval": "dev"})


@pytest.mark.parametrize("flags", [(), ("--config",)])
@pytest.mark.parametrize("kind", ["list", "lines", "large", "missing", "folder", "pipe"])
def test_a_file_that_holds_no_arguments_is_the_scripts_business(here, kind, flags):
    contents = {
        "list": '[{"text": "a"}]',
        "lines": '{"a": 1}\n{"a": 2}',
        "large": f'{{"a": "{"x" * 2**22}"}}',
    }
    if kind in contents:
        Path("data.json").write_text(contents[kind])
    elif kind != "missing":
        {"folder": os.mkdir, "pipe": os.mkfifo}[kind]("data.json")
    Path("train.py").write_text(TRAINER)
    name = "config" if flags else "argument-1"
    assert read_script(["train.py", *flags, "data.json"]).settings.keys() <= {"config"}
    request = Request(script=read_script(["train.py", *flags, "data.json"]))
    assert request.doubts.until_run == (name,)
    planned = cli("plan", *JOB, "--understood", name, "train.py", *flags, "data.json")
    assert planned.exit_code == 0
    assert "data.json" in planned.stderr


@pytest.mark.parametrize("content", ['["a"]', '{"samples": ["a"]}'])
def test_flags_are_passed_beside_a_file_of_data(here, content):
    Path("data.json").write_text(content)
    Path("train.py").write_text("parser.add_argument('--max_length')\nTrainer()\n")
    plan = make_plan(Job(model="1b", mode="full", seq_len=64))
    words = script_words(read_script(["train.py", "data.json"]), plan.spec, plan.origins, plan.shape)
    assert words == ["train.py", "data.json", "--max_length", "64"]


def test_a_file_of_arguments_is_read_as_json_reads_it(here):
    arguments = {"run_name": "🤗", "max_grad_norm": math.inf, "max_length": 77}
    Path("arguments.json").write_text(json.dumps(arguments))
    Path("train.py").write_text(TRAINER)
    assert read_script(["train.py", "arguments.json"]).settings == arguments
    assert plan_json("--model", "1b", "--mode", "full", "train.py", "arguments.json")["job"]["seq_len"] == 77


@pytest.mark.parametrize("encoding", ["shift_jis", "gbk", "utf-8-sig"])
def test_a_script_is_decoded_as_python_decodes_it(here, encoding):
    # In Shift-JIS the second byte of this character is a backslash.
    source = f"# coding: {encoding.removesuffix('-sig')}\nTrainingArguments(run_name='表', note='\\d')\n"
    Path("train.py").write_text(source, encoding, newline="\r\n")
    assert read_script(["train.py"]).settings == {"run_name": "表", "note": "\\d"}


@pytest.mark.parametrize(
    ("source", "said"),
    [
        (TRAINER.encode("utf-16"), "Save it as UTF-8"),
        ("a = '表'".encode("shift_jis"), "Save it as UTF-8"),
        (b"a = " + b"-" * 100_000 + b"1", "nests too deeply"),
        (b"a = 1, 1, 1\n" * 30_000, "200,000 Python tokens"),
    ],
    ids=["UTF-16", "no coding line", "deep", "long"],
)
def test_a_script_that_python_cannot_read_says_why(here, source, said):
    Path("train.py").write_bytes(source)
    assert said in refusal("plan", *JOB, "train.py")


def test_a_long_chain_of_calls_is_read(here):
    Path("train.py").write_text(f"Trainer(a={'+'.join('1' * 600)})\ndata{'.map()' * 400}\n")
    assert plan_json(*JOB, "train.py")["job"]["trainer"] == "transformers"
