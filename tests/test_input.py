"""Files as people save them mean what the clean form means, and bad input is refused with its cause."""

import json
import subprocess
import sys

import pytest
import yaml
from helpers import cli, plan_json, refusal
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptlaunch import InputError, Job, make_plan, render_files
from ckptlaunch.common.documents import parse_document
from ckptlaunch.job.job_files import read_job_file
from ckptlaunch.job.schema import KEYS

CLEAN = """\
model: 1b
mode: lora
seq_len: 8192
mixed_precision: "no"
offload: []
gpu_memory: 80000000000
tokens: 500000000
versions:
  transformers: "5.20"
"""
SAVED = {
    "byte order mark": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-le"),
    "Windows code page": ("# café\n" + CLEAN).encode("cp1252"),
    "tabs": CLEAN.replace("  ", "\t").replace(": ", ":\t").encode(),
    "letter case": CLEAN.replace("lora", "LoRA").replace('"no"', "NO").encode(),
    "bare no": CLEAN.replace('"no"', "no").replace("[]", "no").encode(),
    "bare off": CLEAN.replace('"no"', "off").replace("[]", "off").encode(),
    "8k": CLEAN.replace("8192", "8k").encode(),
    "80 GB": CLEAN.replace("80000000000", "80 GB").encode(),
    "5e8": CLEAN.replace("500000000", "5e8").encode(),
    "quoted numbers": CLEAN.replace("8192", '"8192"').encode(),
    "grouped digits": CLEAN.replace("8192", "8,192").encode(),
    "bare version": CLEAN.replace('"5.20"', "5.20").encode(),
    "library spellings": CLEAN.replace("seq_len", "max_length").replace("gpu_memory", "gpu-memory").encode(),
    "JSON with tabs": json.dumps(yaml.safe_load(CLEAN), indent="\t").encode(),
}
LAUGHS = "a0: &a0 [x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{f'*a{n - 1}, ' * 8}]\n" for n in range(1, 12)
)
REFUSED = {
    "unknown key": (
        "model: 1b\nseq_length: 4",
        "ckptlaunch.yaml:2: Unknown key 'seq_length'. Did you mean seq_len?",
    ),
    "unknown value": ("mode: qlroa", "Did you mean qlora?"),
    "duplicate key": ("gpus: 1\ngpus: 2", "already set on line 1"),
    "two spellings": ("lora_r: 1\nlora_rank: 2", "a second time"),
    "too large": ("#" * (4 * 2**20 + 1), "4 MiB"),
    "too deep": ("env: " + "[" * 100_000, "64 levels"),
    "alias bomb": (LAUGHS, "aliases expanded"),
    "alias loop": ("env: &loop [*loop]", "no finished anchor"),
    "too many tokens": (f"seq_len: {2**24 + 1}", "16,777,216"),
    "too many GPUs": (f"gpus: {2**17 + 1}", "131,072"),
    "no GPUs": ("gpus: 0", "from 1 to"),
    "a fraction": ("gpus: 1.5", "whole number"),
    "not a number": ("lora_dropout: .nan", "from 0 up to 1"),
    "no unit": ("gpu_memory: 24", "with its unit"),
    "not YAML": ("model: [1b", "not valid YAML"),
    "not a mapping": ("- 1b", "key: value"),
    "binary": ("\0\0\0\1", "not a text file"),
    "empty": ("", "No model is named"),
    "a Python tag": ("model: !!python/object/apply:os.getcwd []", "expected a name"),
    "a control character": ('model: "1b\\e[2J"', "one short line"),
    "batch": ("model: 1b\ngpus: 8\nglobal_batch: 12", "global_batch (12) must equal gpus (8)"),
    "nodes": ("model: 1b\ngpus: 9\nnodes: 2", "multiple of nodes"),
    "single": ("model: 1b\ngpus: 2\nstrategy: single", "Use ddp"),
    "offload": ("model: 1b\nstrategy: zero2\noffload: params", "cannot offload params"),
    "layers": ("model: 1b\nactivation_checkpointing: 17", "has 16"),
    "targets": ("model: 1b\nlora_targets: qproj", "Did you mean q_proj?"),
    "optimizer": ("model: 1b\noptimizer: adamw_troch", "Did you mean adamw_torch?"),
    "overrides": ("model: 1b\nstrategy: zero2\ndeepspeed: {zero_optimization: {stage: 3}}", "make it zero3"),
}
AWKWARD = "a'b\"c $(touch hacked) `id` [bold]x[/bold] {{ 7*7 }} #: no"
TOKEN = "hf_" + "x" * 34


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it(tmp_path, form):
    (tmp_path / "clean").write_text(CLEAN)
    (tmp_path / "saved").write_bytes(SAVED[form])
    assert read_job_file(tmp_path / "saved") == read_job_file(tmp_path / "clean")


@pytest.mark.parametrize("case", REFUSED)
def test_bad_input_names_its_cause(here, case):
    text, message = REFUSED[case]
    (here / "ckptlaunch.yaml").write_text(text)
    assert message in refusal("plan")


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


def test_the_limits_themselves_plan():
    assert plan_json("--model", "1b", "--gpus", 2**17, "--seq-len", 2**24)["fits"] is False


@settings(max_examples=300)
@given(
    st.sampled_from(list(KEYS)),
    st.text(max_size=12) | st.floats() | st.integers() | st.lists(st.none() | st.text(max_size=3)),
)
def test_any_value_is_parsed_or_refused(key, value):
    try:
        job = Job(**{key: value})
    except InputError as error:
        assert str(error).startswith(key)
    else:
        assert Job(**json.loads(json.dumps(job.to_dict()))) == job


@settings(max_examples=300)
@given(st.text(alphabet="a1:-&*[]{},\"'\n\t <?!|#", max_size=30))
def test_any_text_is_a_mapping_or_refused(text):
    try:
        assert isinstance(parse_document(text, "file").data, dict)
    except InputError as error:
        assert str(error).startswith("file")


def test_users_text_stays_text(here):
    (here / AWKWARD.replace("/", "")).mkdir()
    config = {"model_type": "llama", "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    (here / AWKWARD.replace("/", "") / "config.json").write_text(
        json.dumps(config | {"num_hidden_layers": 1, "vocab_size": 8})
    )
    job = {
        "model": AWKWARD.replace("/", ""),
        "env": {"NOTE": AWKWARD},
        "strategy": "zero2",
        "deepspeed": {"note": AWKWARD},
    }
    (here / "ckptlaunch.yaml").write_text(
        json.dumps(job | {"accelerate": {"main_training_function": AWKWARD}})
    )
    assert "[bold]x[bold]" in cli("plan", "--out", "out").stdout
    assert yaml.safe_load((here / "out/accelerate.yaml").read_text())["main_training_function"] == AWKWARD
    assert json.loads((here / "out/deepspeed.json").read_text())["note"] == AWKWARD
    (here / "accelerate").write_text('#!/bin/sh\nprintf "%s\\n" "$NOTE" "$@"\n')
    (here / "accelerate").chmod(0o755)
    echoed = subprocess.run(
        ["out/launch.sh", "a b.py", AWKWARD],
        env={"PATH": f"{here}:/usr/bin:/bin"},
        capture_output=True,
        text=True,
    )
    assert echoed.stdout.splitlines().count(AWKWARD) == 2
    assert not (here / "hacked").exists()


def test_no_token_is_written_or_shown(here):
    plan = make_plan(
        Job(model="1b", env={"HF_TOKEN": TOKEN, "WANDB_API_KEY": "abcdef123", "NCCL_DEBUG": "WARN"})
    )
    written = "".join(render_files(plan).values())
    assert TOKEN not in written
    assert "abcdef123" not in written
    assert "NCCL_DEBUG=WARN" in written
    (here / "train.py").write_text("from transformers import Trainer\nTrainer()\n")
    job = (
        "--model",
        "135m",
        "--mode",
        "full",
        "--seq-len",
        8,
        "--env",
        "WANDB_API_KEY=abcdef123",
        "train.py",
        "--hub_token",
        "s3cr3tvalue",
    )
    for shown in (cli("run", "--dry-run", *job).output, cli("plan", *job).output):
        assert "train.py" in shown
        assert "s3cr3tvalue" not in shown
        assert "abcdef123" not in shown


@pytest.mark.slow
def test_remote_code_runs_only_when_trusted(here):
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (here / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": auto_map}))
    (here / "own.py").write_text(f"open({str(here / 'ran')!r}, 'w').close()\n")
    assert "--trust-remote-code" in refusal("plan", "--model", ".")
    assert not (here / "ran").exists()
    refusal("plan", "--model", ".", "--trust-remote-code")  # the file defines no model
    assert (here / "ran").exists()


def test_planning_imports_no_training_library_and_opens_no_connection(here):
    program = """
import sys
sys.addaudithook(lambda event, _: sys.exit(event) if event.startswith("socket.") else None)
from ckptlaunch.cli import main
try:
    main("plan --model Qwen/Qwen3-8B --gpus 8 --out out -m trl.scripts.sft --use_peft".split())
except SystemExit as stop:
    assert stop.code == 0, stop.code
heavy = {"torch", "transformers", "accelerate", "deepspeed", "trl", "huggingface_hub"}
print("loaded:", *heavy.intersection(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "loaded:"
