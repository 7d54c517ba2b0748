"""What only the ranks can see is put right, planned for again, or stops the run before step 1."""

import subprocess
import sys

import pytest

from ckptlaunch import Job, make_plan, render_files
from ckptlaunch.common.run_folder import RunFolder
from tests.support.launching import Run
from tests.support.paths import SCRIPTS

pytestmark = pytest.mark.usefixtures("habits_variables")
TRAINER, LOOP = SCRIPTS / "surprising.py", SCRIPTS / "surprising_loop.py"


@pytest.fixture
def run(tiny, tmp_path, monkeypatch):
    def launch(surprise, *arguments, seq_len=8, exit_code=0):
        monkeypatch.setenv("SURPRISE", surprise)
        job = ("--model", tiny / "model", "--mode", "full", "--seq-len", seq_len)
        return Run(tmp_path, *job, *arguments, exit_code=exit_code)

    return launch


def room_for(tiny, **keys):
    """Pins under which a job with these keys just fits."""
    pins = {"strategy": "single", "offload": ()}
    job = Job(model=str(tiny / "model"), mode="full", gpu_type="cpu", global_batch=8, **pins, **keys)
    needed = make_plan(job).memory.required_bytes
    return ("--strategy", "single", "--offload", "none", "--gpu-memory", f"{needed * 1.1 / 2**20:.4f}MiB")


def test_a_longer_sample_leads_to_a_new_plan(run, tiny):
    pins = room_for(tiny, seq_len=256, micro_batch=1, activation_checkpointing="none", eval_batch=1)
    done = run("long sample", *pins, TRAINER)
    assert done.said.count("Planned again") == 1
    assert "seq_len 8 → 256" in done.said
    job = done.record["job"]
    assert (job["seq_len"], job["global_batch"], job["strategy"]) == (256, 8, "single")
    assert done.each_rank("micro_batch") == [job["micro_batch"]] != [8]
    assert (done.each_rank("steps"), done.each_rank("global_batch")) == ([2], [8])


@pytest.mark.slow
def test_a_resumed_run_keeps_its_new_plan(run):
    options = ("--gpu-memory", "4MiB", "--resume", TRAINER)
    job = run("long sample", *options).record["job"]
    again = run("long sample", *options)
    assert "Planned again" not in again.said
    assert "resuming from out/checkpoint-2" in again.said
    assert again.record["job"] == job


@pytest.mark.slow
def test_the_evaluation_batch_is_lowered_only_where_it_steers_nothing(run, tiny):
    pins = room_for(tiny, seq_len=256, micro_batch=1, activation_checkpointing="full", eval_batch=1)
    assert "eval_batch: 8 → " in run("evaluation", *pins, TRAINER, seq_len=256).said
    steered = run("best model", *pins, TRAINER, seq_len=256, exit_code=1)
    assert "evaluation batch of 8 stands, as the results of evaluation steer its training" in steered.said


def test_an_own_split_that_does_not_fit_stops_before_step_one(run, tiny):
    pins = room_for(tiny, seq_len=256, micro_batch=1, activation_checkpointing="full", eval_batch=1)
    done = run("own loss", *pins, TRAINER, seq_len=256, exit_code=1)
    assert "own split of 8 × 1 stands, as the script has its own compute_loss_func" in done.said
    assert "less memory. `--micro-batch" in done.said
    assert "No other plan fits either" in done.record["diagnosis"]["next_step"]
    assert not done.each_rank("steps")[0]


def test_a_longer_batch_after_step_one_is_checkpointed(run, tiny):
    pins = room_for(tiny, seq_len=256, micro_batch=2, activation_checkpointing="full", eval_batch=2)
    done = run("long sample in a stream", *pins, TRAINER)
    assert "seq_len is 256, not 8; activation_checkpointing is full, not none" in done.said
    assert (done.each_rank("checkpointed_blocks"), done.each_rank("steps")) == ([4], [2])
    [rank] = done.record["ranks"]
    assert (rank["own_split_stood"], rank["micro_batch"], rank["global_batch"]) == (True, 2, 8)
    assert "a stream" in rank["own_split_reason"]


def test_what_only_the_objects_show_keeps_the_scripts_own_savings(run):
    done = run("metrics", TRAINER)
    assert done.said.count("not understood, so the estimate may be too low: compute_metrics") == 1
    assert (done.each_rank("checkpointed_blocks"), done.each_rank("micro_batch")) == ([4], [2])


@pytest.mark.slow
def test_deepspeed_is_launched_again_in_the_precision_of_the_script(run):
    done = run("precision", "--strategy", "zero2", TRAINER)
    assert "Planned again" in done.said
    assert done.each_rank("mixed_precision") == ["bf16"]


def test_a_loop_with_another_global_batch_than_was_asked_for_makes_no_step(run):
    done = run("none", "--global-batch", 2, LOOP, exit_code=2)
    assert "global_batch 2 cannot be applied: the script sets 6" in done.said
    assert "stepped" not in done.said


@pytest.mark.slow
def test_a_loop_that_accumulates_by_hand_is_recorded_as_it_is(run):
    done = run("none", LOOP)
    assert (done.each_rank("grad_accum"), done.each_rank("global_batch")) == ([3], [6])
    assert done.record["job"]["global_batch"] == 6


@pytest.mark.slow
def test_a_plugin_for_another_strategy_stops_the_run(run):
    done = run("plugin", "--gpus", 2, "--strategy", "ddp", LOOP, exit_code=2)
    assert "the plan's strategy is ddp, but its Accelerator is given a DeepSpeed plugin" in done.said


@pytest.mark.parametrize(
    ("script", "surprise", "cause"), [(TRAINER, "cpu", "sets use_cpu"), (LOOP, "none", "came up on the CPU")]
)
def test_a_rank_on_the_cpu_stops_under_a_plan_for_a_gpu(tiny, tmp_path, monkeypatch, script, surprise, cause):
    plan = make_plan(Job(model=str(tiny / "model"), mode="full", gpu_type="h100", mixed_precision="no"))
    (tmp_path / "plan.json").write_text(render_files(plan)["plan.json"])
    monkeypatch.setenv("SURPRISE", surprise)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, "-m", "ckptlaunch.runtime", tmp_path, script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2, done.stderr
    assert cause in done.stderr
    assert "steps" not in RunFolder(tmp_path).ranks()[0]
