"""The command: its estimate, `--out`, many files at once, and the findings that `run` asks for."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from ckptlaunch import Job, make_plan
from ckptlaunch.check import run_findings
from ckptlaunch.libraries.script import read_script
from tests.check.check_cases import DDP, LLAMA, WITH_FILE, faults, findings, fsdp, report, zero
from tests.support.commands import cli, plan_json, refusal
from tests.support.paths import ROOT

pytestmark = pytest.mark.usefixtures("here")
ARGUMENTS = ("--", "--per_device_train_batch_size", "4", "--bf16")
ON_8B = ("a.yaml", *LLAMA.split(), "--gpus", "8")


def write(**files):
    for name, text in files.items():
        Path(name.replace("_", ".")).write_text(text)


def test_the_files_are_estimated_as_plan_would_with_the_same_pins():
    write(a_yaml=fsdp(2, "reshard_after_forward: false"))
    pins = (
        "--mode full --strategy fsdp-grad-op --micro-batch 4 --grad-accum 1 --activation-checkpointing none"
    )
    planned = plan_json(*ON_8B[1:], *pins.split(), "--offload", "none", "--eval-batch", 0)
    assert report(*ON_8B, *ARGUMENTS)["plan"]["memory"] == planned["memory"]


def test_deepspeeds_own_defaults_and_batch_are_estimated():
    def job(text):
        write(ds_json=text)
        return report("ds.json", "--model", "llama-3.2-1b", "--gpus", 4)["plan"]["job"]

    sizes = job(zero(3, {"max_live_parameters": 5e6}))["deepspeed"]["zero_optimization"]
    assert (sizes["reduce_bucket_size"], sizes["stage3_max_live_parameters"], sizes["overlap_comm"]) == (
        5e8,
        5e6,
        True,
    )
    fixed = job(zero(train_batch_size=48, train_micro_batch_size_per_gpu=3))
    assert (fixed["micro_batch"], fixed["grad_accum"], fixed["global_batch"]) == (3, 4, 48)


def test_an_unknown_batch_is_not_made_up_from_our_default():
    write(ds_json=zero(gradient_accumulation_steps=1))
    plan = report("ds.json", *LLAMA.split(), "--mode", "lora")["plan"]
    assert (plan["job"]["micro_batch"], plan["fits"]) == (1, True)


def test_out_writes_a_setup_that_fits_and_trains_the_same():
    write(a_yaml=DDP.replace("2", "8"))
    answer = report(*ON_8B, "--out", "better", *ARGUMENTS)
    pinned, better = answer["plan"], answer["better_plan"]
    assert (pinned["fits"], better["fits"]) == (False, True)
    same = ("mode", "seq_len", "global_batch", "optimizer", "mixed_precision", "master_weights")
    assert [better["job"][key] for key in same] == [pinned["job"][key] for key in same]
    assert faults("better") == []
    assert Path("a.yaml").read_text() == DDP.replace("2", "8")


def test_out_never_replaces_a_checked_file():
    Path("accelerate.yaml").write_text(DDP)
    assert "would replace" in refusal(
        "check", "accelerate.yaml", "--model", "1b", "--out", ".", "--overwrite"
    )
    assert "Give --model" in refusal("check", "accelerate.yaml", "--out", "better")


def test_the_text_names_place_rule_fix_and_gain_within_80_columns():
    write(
        a_yaml=WITH_FILE.replace("2", "8"),
        ds_json=zero(train_micro_batch_size_per_gpu=2, bf16={"enabled": "auto"}),
    )
    result = cli("check", *ON_8B, *ARGUMENTS)
    assert result.exit_code == 1
    for expected in (
        "ds.json:2: error [deepspeed-trainer-mismatch]",
        "Fix: ",
        "Does not fit",
        "would choose",
        "--seq-len 2048",
    ):
        assert expected in result.stdout
    assert max(map(len, result.stdout.splitlines())) <= 80


def test_a_bad_flag_is_refused_and_a_files_own_model_is_only_noted():
    write(args_yaml="model_name_or_path: /no/such/model\nbf16: true\n")
    assert [(found["rule"], found["severity"]) for found in findings("args.yaml")] == [
        ("not-estimated", "note")
    ]
    assert "no config.json" in refusal("check", "args.yaml", "--model", "/no/such/model")
    assert "unknown GPU" in refusal("check", "args.yaml", "--gpu-type", "h1000")


def test_an_unreadable_file_does_not_hide_the_others():
    write(a_yaml=DDP + "gpus: 2\n")
    result = cli("check", "gone.yaml", "a.yaml")
    assert result.exit_code == 2
    assert "Cannot read gone.yaml" in result.stderr
    assert "accelerate-unknown-key" in result.stdout


def test_a_token_is_not_printed():
    token = "hf_" + "a" * 30
    assert token not in cli("check", "--", "--optim", token).stdout


def test_the_hook_checks_unrelated_files_alone_without_torch():
    write(a_yaml=DDP + "mixed_precision: bf16\n", ds_json=zero(fp16={"enabled": True}), ci_yaml="jobs: {}\n")
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    assert cli("check", "a.yaml", "ds.json").exit_code == 1
    words = [*shlex.split(hook["entry"]), "--model", "qwen2.5-0.5b", "a.yaml", "ds.json", "ci.yaml"]
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", *words], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0, done.stdout
    assert "click" in imported
    assert not imported & {"torch", "transformers", "accelerate", "deepspeed"}


def before_run(source, *arguments, **job):
    Path("train.py").write_text(source)
    plan = make_plan(Job(model="qwen2.5-0.5b", seq_len=128, gpus=2, gpu_type="l4", **job))
    return [
        (found.rule, found.severity) for found in run_findings(plan, read_script(["train.py", *arguments]))
    ]


PARSES = "HfArgumentParser(TrainingArguments)\nTrainer()\n"


def test_run_reports_the_scripts_arguments_unless_they_are_its_own():
    removed = [("removed-trainer-argument", "error")]
    assert before_run(PARSES, "--warmup_ratio", "0.1") == removed
    assert before_run("Trainer(args=TrainingArguments(warmup_ratio=0.1))") == removed
    assert before_run(PARSES + "parser.add_argument('--warmup_ratio')", "--warmup_ratio", "0.1") == []
    assert before_run("Trainer()", "--warmup_ratio", "0.1") == []


def test_run_only_warns_of_a_dead_key_that_trl_would_pass_over():
    write(args_yaml="overwrite_output_dir: true\n")
    found = before_run("TrlParser(SFTConfig)\nSFTTrainer()", "--config", "args.yaml", trainer="trl")
    assert found == [("removed-trainer-argument", "warning")]


def test_run_leaves_out_what_it_repairs():
    repaired = (
        "--fsdp",
        "full_shard",
        "--deepspeed",
        "gone.json",
        "--device_map",
        "auto",
        "--gradient_checkpointing",
    )
    assert before_run(PARSES, *repaired, strategy="zero3") == []


def test_run_and_check_report_a_jobs_overrides():
    assert before_run(PARSES, strategy="zero2", deepspeed={"amp": {}}) == [("deepspeed-removed-key", "error")]
    clipping = {"strategy": "zero2", "deepspeed": {"gradient_clipping": 0.3}}
    assert before_run(PARSES, **clipping) == [("deepspeed-trainer-mismatch", "error")]
    assert before_run(PARSES, "--max_grad_norm", "0.3", **clipping) == []
    own = {"fsdp_config": {"fsdp_activation_checkpointing": True}}
    assert before_run(PARSES, strategy="fsdp", accelerate=own) == [
        ("fsdp2-checkpoint-dropout-wrong-gradients", "error")
    ]
    write(job_yaml="model: qwen2.5-0.5b\ngpus: 2\nseq_len: 128\nstrategy: zero2\ndeepspeed: {amp: {}}\n")
    assert faults("job.yaml") == ["deepspeed-removed-key"]
