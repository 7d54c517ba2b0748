"""A run that runs out of memory, or is stopped and resumed, ends with the weights of an undisturbed one."""

import signal

import pytest

from ckptlaunch import Job, make_plan
from tests.support.commands import refusal
from tests.support.launching import (
    DISTURBED,
    TRAINING,
    Launch,
    assert_trained_undisturbed,
    full_job,
    running_in,
    steps_taken,
)


@pytest.mark.parametrize(
    "strategy",
    ["fsdp", pytest.param("zero2", marks=pytest.mark.slow)],
)
def test_out_of_memory_resumes_with_a_leaner_plan(tiny, tmp_path, strategy):
    older = tmp_path / "out" / "checkpoint-99"  # another run's, which must be neither resumed nor deleted
    older.mkdir(parents=True)
    (older / "trainer_state.json").write_text("{}")
    pins = ("--gpus", 2, "--strategy", strategy, "--micro-batch", 2, "--activation-checkpointing", "full")
    script = (DISTURBED, "--model_name_or_path", tiny / "model", *TRAINING, "--save_steps", 2)
    run = Launch(
        tmp_path,
        *full_job(tiny),
        *pins,
        "--offload",
        "none",
        "--retries",
        1,
        *script,
        variables={"OOM_AT": "4"},
    ).ends_with(0)
    record = run.record
    assert steps_taken(tmp_path) == [1, 2, 3, 3, 4, 5, 6]
    assert "micro_batch 2 → 1" in run.said
    assert [(rank["strategy"], rank["micro_batch"], rank["grad_accum"]) for rank in record["ranks"]] == [
        (strategy, 1, 4)
    ] * 2
    assert sorted(path.name for path in older.parent.glob("checkpoint-*")) == [
        f"checkpoint-{n}" for n in (2, 4, 6, 99)
    ]
    assert_trained_undisturbed(tmp_path, tiny)

    assert (record["outcome"], len(record["retries"]), record["peak_allocated_bytes"]) == ("ok", 1, None)
    assert record["tokens_per_second_per_gpu"] > 0
    assert "Predicted Measured" in run.said
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        scored = make_plan(Job(**record["job"]))
    assert scored.job.micro_batch == 1
    assert record["predicted"] == {
        "peak_allocated_bytes": scored.memory.peak_allocated_bytes,
        "tokens_per_second_per_gpu": scored.speed.tokens_per_second_per_gpu,
    }


def out_of_memory_in_step(step, tiny, folder, *options):
    """The planner splits the batch, and the script runs out of memory unless a pass has one sample."""
    job = ("--model", tiny / "model", "--mode", "full", "--seq-len", 64, "--global-batch", 2)
    script = (DISTURBED, "--model_name_or_path", tiny / "model", *TRAINING, "--max_steps", step + 1)
    pins = ("--activation-checkpointing", "none")
    return Launch(folder, *job, *pins, *options, *script, variables={"OOM_AT": str(step)})


def test_the_planners_setup_is_retried_once_unasked(tiny, tmp_path):
    run = out_of_memory_in_step(2, tiny, tmp_path).ends_with(0)
    assert steps_taken(tmp_path) == [1, 1, 2, 3]
    (retry,) = run.record["retries"]
    assert (retry["before"]["micro_batch"], retry["change"]["micro_batch"]) == (2, 1)
    assert run.record["job"]["activation_checkpointing"] == "none"


@pytest.mark.slow
def test_with_its_batch_pinned_a_run_is_retried_with_a_fused_loss(tiny, tmp_path):
    run = out_of_memory_in_step(2, tiny, tmp_path, "--micro-batch", 2)
    run.ends_with(1)  # a pass still has two samples
    (retry,) = run.record["retries"]
    assert (retry["before"], retry["change"]) == ({"loss": "plain"}, {"loss": "fused"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "options", "said"),
    [
        (2, ("--retries", 0), "Add --retries 2"),
        (2, ("--strategy", "single", "--micro-batch", 2, "--offload", "none"), "Add --retries 2"),
        (2, ("--micro-batch", 2, "--loss", "plain"), "no leaner plan keeps this strategy and your pins"),
        (13, (), "only in its first 10 steps"),
    ],
)
def test_when_a_run_is_not_retried_unasked(tiny, tmp_path, step, options, said):
    run = out_of_memory_in_step(step, tiny, tmp_path, *options).ends_with(1)
    assert (run.record["outcome"], run.record["retries"]) == ("oom", [])
    assert said in run.said


@pytest.mark.slow
def test_sigterm_saves_a_resumable_run_which_then_goes_on(tiny, tmp_path, monkeypatch):
    script = (DISTURBED, "--model_name_or_path", tiny / "model", *TRAINING, "--save_strategy", "no")
    run = Launch(tmp_path, *full_job(tiny), "--resume", *script, variables={"PAUSE_AT": "2"})
    run.wait_until((tmp_path / "paused-2").exists)
    run.process.send_signal(signal.SIGTERM)
    assert run.ends_with(143).record["diagnosis"]["cause"] == "preempted"
    assert not (tmp_path / "out" / "model.safetensors").exists()
    assert running_in(tmp_path) == []

    monkeypatch.chdir(tmp_path)
    other = ("--gpu-type", "cpu", "--resume", "--out", "run")
    assert "has global_batch 8, and this one 16" in refusal(
        "run", *full_job(tiny, global_batch=16), *other, *script
    )

    Launch(tmp_path, *full_job(tiny), "--resume", *script).ends_with(0)
    assert steps_taken(tmp_path) == [1, 2, 3, 4, 5, 6]
    assert_trained_undisturbed(tmp_path, tiny)
