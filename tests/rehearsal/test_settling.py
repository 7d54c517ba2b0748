"""A rehearsal settles what reading a script leaves open, also when the job is otherwise described."""

import json
from pathlib import Path

import pytest

from tests.support.commands import cli, plan_json
from tests.support.rehearsing import peak, rehearsed, with_the_tiny_model

DESCRIBED = ("--model", "model", "--mode", "lora", "--seq-len", 32, "--gpu-type", "a100-40gb")
SWITCHES = """\
import argparse

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--half", action="store_true")
parser.add_argument("--decompose", action="store_true")
parser.add_argument("--tokens", type=int, default=32)
own = parser.parse_args()
model = AutoModelForCausalLM.from_pretrained("model", dtype=torch.bfloat16 if own.half else torch.float32)
model = get_peft_model(model, LoraConfig(use_qalora=own.decompose))
samples = [{"input_ids": [5] * own.tokens, "labels": [5] * own.tokens}] * 16
Trainer(model, TrainingArguments("out", bf16=True, gradient_checkpointing=True), train_dataset=samples).train()
"""
CLASSIFIER = """\
import transformers

kind = getattr(transformers, "AutoModelFor" + "SequenceClassification")
model = kind.from_pretrained("model", num_labels=3, pad_token_id=0)
samples = [{"input_ids": [5] * 256, "labels": 1}] * 16
transformers.Trainer(model, transformers.TrainingArguments("out"), train_dataset=samples).train()
"""


@pytest.fixture
def folder(tiny, here):
    Path("train.py").write_text(SWITCHES)
    return with_the_tiny_model(tiny, here)


def test_own_flags_are_settled_although_the_mode_is_given(folder):
    cli("plan", *DESCRIBED, "--out", "stored", "train.py", "--tokens", 80)
    plan = json.loads(Path("stored/plan.json").read_text())
    assert (plan["verdict"], plan["job"]["dtype"]) == ("fits", "fp32")
    assert {"half", "decompose", "tokens"} <= set(plan["job"]["understood"])
    assert plan["job"]["seq_len"] == 80
    assert "seq_len: 32 → 80, as the script's own samples are that long." in plan["reasons"]
    again = cli("plan", "--plan", "stored", "train.py", "--tokens", 80)
    assert (again.exit_code, again.stderr) == (0, "")  # with no second rehearsal


def test_an_unknown_option_that_a_flag_turns_on_is_named(folder):
    plan = plan_json(*DESCRIBED, "train.py", "--decompose")
    assert (plan["verdict"], plan["not_understood"]) == ("unknown", ["use_qalora"])
    assert plan["job"]["activation_checkpointing"] == "full"


def test_what_a_failed_rehearsal_leaves_open_is_named(folder):
    Path("train.py").write_text(f"open('no-such-data')\n{SWITCHES}class Weighted(Trainer): ...\n")
    plan = plan_json(*DESCRIBED, "train.py", "-t", "a-secret", "positional")
    assert plan["verdict"] == "unknown"
    names = {"half", "decompose", "tokens", "dtype", "use_qalora", "-t", "argument-3", "Weighted"}
    assert set(plan["not_understood"]) == names


def untruncated(long_sample):
    """A TRL recipe that cuts no sample, over data with one long one."""
    Path("data").mkdir()
    rows = [{"input_ids": [5] * length} for length in [20] * 15 + [long_sample]]
    Path("data/train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("recipe.yaml").write_text(
        "model_name_or_path: model\ndataset_name: data\noutput_dir: out\nmax_length: null\n"
        "per_device_train_batch_size: 1\ngradient_accumulation_steps: 8\n"
    )
    return ("-m", "trl.scripts.sft", "--config", "recipe.yaml")


def test_with_no_truncation_the_length_is_the_datas_longest(folder):
    plan = plan_json("--gpu-type", "a100-40gb", *untruncated(6002))
    assert (plan["verdict"], plan["job"]["seq_len"]) == ("fits", 6002)


BY_NAME = """\
import datasets, transformers, trl

data = datasets.Dataset.from_list([{"input_ids": [5] * 40}] * 16)
tokenizer = transformers.AutoTokenizer.from_pretrained("model")
arguments = trl.SFTConfig("out", max_length=None)
trl.SFTTrainer("meta-llama/Llama-3.2-1B", arguments, train_dataset=data, processing_class=tokenizer).train()
"""


@pytest.mark.slow
def test_trl_builds_a_model_that_only_the_catalogue_can_describe(folder, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    Path("train.py").write_text(BY_NAME)
    plan = plan_json("--gpu-type", "a100-40gb", "train.py")
    assert (plan["verdict"], plan["job"]["seq_len"]) == ("fits", 40)


@pytest.mark.slow
def test_with_no_truncation_and_no_data_the_length_is_not_understood(folder):
    words = untruncated(6002)
    Path("data/train.jsonl").unlink()
    plan = plan_json("--gpu-type", "a100-40gb", *words)
    assert (plan["verdict"], plan["not_understood"]) == ("unknown", ["max_length"])
    assert (plan["job"]["micro_batch"], plan["job"]["activation_checkpointing"]) == (1, "full")


@pytest.mark.slow
def test_a_rehearsal_that_finds_longer_samples_plans_again(folder):
    words = ("--gpu-type", "a100-40gb", "--gpu-memory", "2GiB", "--seq-len", 64, *untruncated(6002))
    first = plan_json(*words)["job"]
    report = rehearsed(*words)
    assert (first["seq_len"], report["job"]["seq_len"], report["fits"]) == (64, 6002, True)
    assert report["job"]["micro_batch"] < first["micro_batch"]


@pytest.mark.slow
def test_a_classifier_is_seen_and_traces_as_it_is_estimated(folder):
    Path("train.py").write_text(CLASSIFIER)
    report = rehearsed("--gpu-type", "a100-40gb", "train.py")
    assert (report["job"]["task"], report["job"]["extra_memory"]) == ("classify", 0)
    assert peak(report) == pytest.approx(report["rehearsal"]["formula_bytes"], rel=0.02)
