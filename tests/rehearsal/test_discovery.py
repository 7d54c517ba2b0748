"""`run` and `plan` with a script that nothing describes, and the job that `rehearse` saves."""

import pytest
import yaml

from tests.support.commands import GIB, cli, plan_json, refusal
from tests.support.launching import Run
from tests.support.paths import SCRIPTS
from tests.support.rehearsing import peak, rehearsed, with_the_tiny_model, write_config

LORA, OWN_FLAGS, EXTRA_HEAD = (
    SCRIPTS / f"{name}.py" for name in ("hard_coded_lora", "own_flags", "extra_head")
)
MUCH_DATA = """\
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling, Trainer

lengths = [3 + index % 5 for index in range(60_000)] + [333]
data = Dataset.from_dict({"input_ids": [[5] * length for length in lengths]})
collator = DataCollatorForLanguageModeling(AutoTokenizer.from_pretrained("model"), mlm=False)
Trainer(AutoModelForCausalLM.from_pretrained("model"), None, collator, data).train()
"""


@pytest.mark.cold
def test_a_hard_coded_lora_script_trains_with_no_options(tiny, here):
    run = Run(with_the_tiny_model(tiny, here), LORA)
    job = yaml.safe_load((run.folder / "run" / "plan.json").read_text())["job"]
    assert (job["mode"], job["lora_rank"], job["seq_len"], job["global_batch"]) == ("lora", 4, 96, 6)
    assert run.each_rank("micro_batch")[0] * run.each_rank("grad_accum")[0] == 6
    assert len(run.losses) == 4
    assert (run.folder / "out" / "adapter_model.safetensors").exists()
    assert "differs from the plan" not in run.said


def test_a_script_with_flags_of_its_own_trains_and_keeps_its_global_batch(tiny, here):
    run = Run(with_the_tiny_model(tiny, here), OWN_FLAGS, "--base", "model", "--bs", 5, "--accumulate", 2)
    assert "full · 200 tokens · global batch 10" in run.said  # the last sample's length
    assert run.each_rank("micro_batch")[0] * run.each_rank("grad_accum")[0] == 10
    assert len(run.losses) == 3


def test_batches_with_no_tokens_are_named_as_the_cause(tiny, here):
    with_the_tiny_model(tiny, here)
    (here / "empty.py").write_text(MUCH_DATA.replace("[[5] * length for length in lengths]", "[[]] * 8"))
    said = refusal("plan", "empty.py")
    assert "batches hold no tokens" in said
    assert "Traceback" not in said


@pytest.mark.slow
def test_what_is_not_understood_in_a_command_outlasts_discovery(tiny, here):
    with_the_tiny_model(tiny, here)
    plan = plan_json("torchrun", "--shiny=3", "--max_restarts=2", LORA)
    assert (plan["job"]["seq_len"], plan["verdict"], plan["not_understood"]) == (96, "unknown", ["shiny"])
    assert any("does not use --max_restarts" in reason for reason in plan["reasons"])


@pytest.mark.slow
def test_the_longest_sample_is_found_in_more_data_than_is_collated(tiny, here):
    with_the_tiny_model(tiny, here)
    (here / "train.py").write_text(MUCH_DATA)
    (here / "ckptlaunch.yaml").write_text("mode: lora\nglobal_batch: 4\n")  # the script sets neither
    job = plan_json("train.py")["job"]
    assert (job["seq_len"], job["mode"], job["global_batch"]) == (333, "lora", 4)


@pytest.mark.slow
def test_a_saved_job_spares_the_next_run_its_discovery(tiny, here):
    with_the_tiny_model(tiny, here)
    report = rehearsed("--save", "--gpus", 2, "--gpu-type", "cpu", LORA)
    assert plan_json(LORA)["job"] == report["job"]
    assert "exists already" in refusal("rehearse", "--save", LORA)
    run = Run(here, LORA)
    assert "without weights" not in run.said
    assert run.each_rank("micro_batch")[0] * run.each_rank("grad_accum")[0] == 6


def test_the_plan_includes_what_the_script_holds_beyond_the_formula(here):
    write_config(here / "model", "HuggingFaceTB/SmolLM2-135M", num_hidden_layers=2)
    discovered = plan_json(EXTRA_HEAD)
    job, head = discovered["job"], 576 * 100_000
    assert (job["trainer"], job["micro_batch"], job["seq_len"]) == ("custom", 4, 1024)
    assert job["extra_resident"] == pytest.approx(16 * head, rel=0.02)  # weight, gradient and two moments
    assert job["extra_memory"] > 4 * 100_000  # its logits

    report = rehearsed("--save", EXTRA_HEAD)
    assert peak(report) > report["rehearsal"]["formula_bytes"] + 2 * GIB
    assert peak(discovered) == pytest.approx(peak(report), rel=0.01)
    assert report["rehearsal"]["largest_tensors"][0]["bytes"] == 4 * 1024 * 100_000 * 4
    assert "tags" in {tensor["module"] for tensor in report["rehearsal"]["largest_tensors"]}
    saved = cli("plan", EXTRA_HEAD)
    assert saved.stderr == ""
    assert peak(plan_json(EXTRA_HEAD)) == pytest.approx(peak(report), rel=0.01)


@pytest.mark.slow
def test_a_failed_discovery_names_the_flags_and_a_pinned_strategy_still_plans(here):
    (here / "train.py").write_text(
        "from accelerate import Accelerator\nAccelerator()\nopen('no-such-data')\n"
    )
    message = refusal("plan", "train.py")
    assert "FileNotFoundError" in message
    assert "Give --model, --mode, --seq-len" in message
    assert plan_json("--strategy", "ddp", "--gpus", 2, "train.py")["fits"] is None


def test_a_script_that_shows_no_training_is_never_run(here):
    (here / "train.py").write_text("raise SystemExit('ran')\n")
    assert cli("plan", "--strategy", "ddp", "--gpus", 2, "train.py").stderr == ""
    assert "nothing to rehearse" in refusal("rehearse", "train.py")
