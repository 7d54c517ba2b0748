"""Rehearsals against published GPU runs, and against the formula for each of TRL's trainers."""

import json
import shutil

import pytest
from accuracy import MEASURED

from ckptlaunch import Job, make_plan
from ckptlaunch.libraries.versions import installed_has
from tests.support.paths import SCRIPTS
from tests.support.rehearsing import peak, rehearsed, write_config

RUNS = {run["id"]: run for run in map(json.loads, MEASURED.read_text().splitlines())}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def rehearse_the_run(folder, run_id, *script):
    run = RUNS[run_id]
    write_config(folder / "model", run["job"]["model"])
    # With the run's own library versions, the estimator would have a part in the figure.
    job = {key: value for key, value in run["job"].items() if key != "versions"}
    job |= {"model": "model", "kernels": "none"}  # its transformers had none by default
    (folder / "ckptlaunch.yaml").write_text(json.dumps(job))
    return rehearsed(*script)


def assert_matches_the_run(folder, run_id, *script):
    run, report = RUNS[run_id], rehearse_the_run(folder, run_id, *script)
    assert report["rehearsal"]["stand_ins"] == {}
    assert report["rehearsal"]["traced_bytes"] == pytest.approx(run["peak_allocated_bytes"], rel=0.02)
    assert peak(report) == pytest.approx(run["peak_allocated_bytes"], rel=0.02)
    assert sum(report["memory"]["parts"].values()) == peak(report)
    print(f"{run_id}: {peak(report) / run['peak_allocated_bytes'] - 1:+.2%}")


@pytest.mark.parametrize("run_id", ["ibm-fms-main-009", slow("ibm-fms-main-010")])
def test_a_hard_coded_trainer_script_matches_its_measured_run(here, run_id):
    assert_matches_the_run(here, run_id, SCRIPTS / "fms_trainer.py")


@pytest.mark.parametrize(
    "run_id",
    [
        "a6000-qwen0.5b-fsdp2-g4",
        slow("a6000-qwen1.5b-fsdp2-g2"),
        slow("infra09-single-mb2"),
        slow("infra09-w2-ddp-mb2"),
        slow("infra09-lora-single-mb2"),
        slow("fitcheck-03"),
    ],
)
def test_a_hand_written_loop_matches_its_measured_run(here, run_id):
    assert_matches_the_run(here, run_id, SCRIPTS / "measured_loop.py", json.dumps(RUNS[run_id]["job"]))


def test_a_strategy_that_cannot_be_traced_still_matches_its_measured_run(here):
    run = RUNS["a6000-qwen0.5b-zero3-g4"]
    report = rehearse_the_run(here, run["id"], SCRIPTS / "measured_loop.py", json.dumps(run["job"]))
    assert report["rehearsal"]["stand_ins"]["strategy"] == {"traced": "fsdp", "job": "zero3"}
    assert report["rehearsal"]["traced_bytes"] != pytest.approx(run["peak_allocated_bytes"], rel=0.1)
    assert peak(report) == pytest.approx(run["peak_allocated_bytes"], rel=0.02)


@pytest.fixture
def small_models(tiny, here):
    for name in ("model", "teacher"):
        shutil.copytree(tiny / "model", here / name, ignore=shutil.ignore_patterns("*.safetensors"))
        llama = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
        write_config(here / name, "Qwen/Qwen2.5-0.5B", num_hidden_layers=4, pad_token_id=0, **llama)


@pytest.mark.parametrize(
    ("task", "mode", "strategy"),
    [
        ("sft", "qlora", "ddp"),
        slow("sft", "qlora", "fsdp"),
        slow("dpo", "lora", "fsdp"),
        slow("reward", "full", "ddp"),
        slow("distill", "lora", "ddp"),
    ],
)
def test_a_trl_trainer_is_discovered_and_traced_at_its_longest(small_models, task, mode, strategy):
    report = rehearsed("--gpus", 2, "--strategy", strategy, SCRIPTS / "trl_trainers.py", task, mode)
    job = report["job"]
    assert (job["task"], job["mode"], job["seq_len"], job["global_batch"]) == (task, mode, 512, 4)
    assert job["teacher"] == ("teacher" if task == "distill" else None)
    for_kernels = (
        {"kernels": {"traced": "none", "job": "hub"}} if installed_has("hub_kernels_by_default") else {}
    )
    assert (
        report["rehearsal"]["stand_ins"] == for_kernels
    )  # its samples have 6 tokens, so they were stretched
    assert peak(report) == pytest.approx(report["rehearsal"]["formula_bytes"], rel=0.03)


@pytest.mark.slow
def test_the_estimator_supplies_what_cannot_be_traced(small_models):
    pins = ("--strategy", "zero3", "--offload", "optimizer", "--gpus", 4)
    report = rehearsed(*pins, SCRIPTS / "trl_trainers.py", "sft", "full")
    trace = report["rehearsal"]
    assert trace["stand_ins"]["strategy"] == {"traced": "fsdp", "job": "zero3"}
    assert trace["stand_ins"]["offload"] == {"traced": [], "job": ["optimizer"]}
    # The peak is the formula's, corrected by the trace. That is sound if the two agree on the job that was traced.
    traced_job = report["job"] | {"strategy": "fsdp", "backend": "fsdp", "offload": [], "kernels": "none"}
    formula = make_plan(Job(**traced_job | {"extra_memory": 0, "extra_resident": 0})).to_dict()
    assert trace["traced_bytes"] == pytest.approx(peak(formula), rel=0.03)
    assert peak(report) != pytest.approx(trace["traced_bytes"], rel=0.03)
    assert sum(report["memory"]["parts"].values()) == peak(report)
