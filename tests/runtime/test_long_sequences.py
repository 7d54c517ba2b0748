"""The chunked loss, tiled MLPs and ring attention, through `run`, train what one plain process trains."""

import json
import subprocess

import pytest

from ckptlaunch import Job, make_plan, render_files
from ckptlaunch.launch.folder import write_folder
from tests.support.launching import logged_losses, on_pretend_cards, torchrun_environment
from tests.support.long_rows import assert_matches_one_process, found, habits, launch, one_process
from tests.support.trained import Trained, run_in_one_process

CHUNKED = ("--loss", "fused")
TILED = ("--mlp-tiles", 3)
RING = ("--strategy", "fsdp", "--context-parallel", 2)
RING_JOB = {
    "mode": "full",
    "strategy": "fsdp",
    "context_parallel": 2,
    "micro_batch": 2,
    "mixed_precision": "no",
}
LEVERS = {"chunked": CHUNKED, "tiled": TILED, "ring": RING, "together": (*CHUNKED, *TILED, *RING)}
slow = pytest.mark.slow


def assert_used(run, options, trainer="trainer"):
    for rank in run.record["ranks"]:
        assert rank["chunked_loss"] == ("fused" in options and trainer == "trainer")
        assert rank["mlp_tiles"] == (3 if "--mlp-tiles" in options else 1)
        assert rank["context_parallel"] == (2 if "--context-parallel" in options else 1)
        assert rank["global_batch"] == 8


def lever_cases():
    for lever in LEVERS:
        for trainer in ("trainer", "sft"):
            for mode in ("full", "lora"):
                is_quick = (lever, trainer, mode) == ("together", "trainer", "lora")
                yield pytest.param(lever, trainer, mode, marks=() if is_quick else slow)


@pytest.mark.parametrize(("lever", "trainer", "mode"), list(lever_cases()))
def test_each_lever_matches_one_process(tiny, tmp_path, lever, trainer, mode):
    options, variables = LEVERS[lever], habits(trainer, mode)
    if "--loss" not in options and trainer == "trainer":
        options += ("--loss", "plain")
    gpus = 2 if "--context-parallel" in options else 1
    run = launch(tiny / "model", tmp_path, variables, *options, "--micro-batch", 2, gpus=gpus).ends_with(0)
    assert_used(run, options, trainer)
    assert_matches_one_process(tiny / "model", tmp_path, variables)


@slow
@pytest.mark.parametrize(
    ("strategy", "mode"),
    [
        (("ddp",), "head"),
        (("fsdp",), "head"),
        (("fsdp", "--fsdp-version", 1), "head"),
        (("zero1",), "lora"),
        (("zero2",), "full"),
        (("zero3",), "full"),
        (("zero3", "--activation-checkpointing", "full"), "head"),
    ],
    ids=str,
)
def test_the_chunked_loss_and_tiles_work_under_every_strategy(tiny, tmp_path, strategy, mode):
    options, variables = (*CHUNKED, *TILED, "--strategy", *strategy, "--micro-batch", 2), habits(mode=mode)
    assert_used(launch(tiny / "model", tmp_path, variables, *options).ends_with(0), options)
    # Two ranks weigh their evaluation batches by tokens, and one process weighs them alike.
    assert_matches_one_process(tiny / "model", tmp_path, variables, evaluation=1e-2)


@slow
def test_a_script_that_reads_the_logits_keeps_them(tiny, tmp_path):
    variables = habits(quirks="reads")
    run = launch(tiny / "model", tmp_path, variables, *CHUNKED, gpus=1).ends_with(0)
    assert "not chunked, as the script has its own compute_loss" in run.said
    assert (run.record["job"]["loss"], run.record["ranks"][0]["chunked_loss"]) == ("plain", False)
    assert_matches_one_process(tiny / "model", tmp_path, variables)


@slow
def test_two_rings_resume_and_predict_as_one_process_does(tiny, tmp_path):
    model, options, variables = tiny / "model", LEVERS["together"], habits(quirks="predicts")
    first = launch(model, tmp_path, variables | {"FAIL_AFTER": "2"}, *options, gpus=4, name="first")
    assert "a planted failure" in first.ends_with(1).said
    run = launch(model, tmp_path, variables, *options, "--resume", gpus=4).ends_with(0)
    assert_used(run, options)
    assert [rank["steps"] for rank in run.record["ranks"]] == [2] * 4
    assert_matches_one_process(model, tmp_path, variables)
    expected = found(one_process(model, **variables))["predictions"]
    assert found(tmp_path)["predictions"] == pytest.approx(expected, abs=1e-4)


@slow
@pytest.mark.parametrize(
    ("quirk", "cause"), [("left", "padded on the left"), ("reads", "has its own compute_loss")]
)
def test_a_ring_that_would_be_wrong_is_refused(tiny, tmp_path, quirk, cause):
    run = launch(tiny / "model", tmp_path, habits(quirks=quirk), *RING, "--micro-batch", 2).ends_with(2)
    assert cause in run.said
    assert "--context-parallel 1" in run.said
    assert not any(rank["steps"] for rank in run.record["ranks"])


@slow
@pytest.mark.parametrize("mode", ["full", "lora"])
def test_all_three_work_in_16_bits_on_cards(tiny, tmp_path, mode):
    model, variables = tiny / "model", habits(mode=mode)
    options = (
        *LEVERS["together"],
        "--mixed-precision",
        "bf16",
        "--kernels",
        "none",
        "--offload",
        "activations",
    )
    with on_pretend_cards():
        assert_used(launch(model, tmp_path, variables, *options).ends_with(0), options)
    ours, in_fp32 = Trained(tmp_path, model), Trained(one_process(model, **variables), model)
    assert ours.losses == pytest.approx(in_fp32.losses, abs=0.03)
    assert ours.distance_from(in_fp32) < 0.05


@slow
def test_a_stored_plans_ring_gives_way_to_left_padding(tiny, tmp_path):
    """Nobody has asked for the ring, so the run goes on without it, at the same global batch."""
    model, variables = tiny / "model", habits(quirks="left")
    plan = make_plan(Job(model=str(model), gpu_type="cpu", gpus=2, seq_len=61, global_batch=8, **RING_JOB))
    stored = plan.to_dict()
    stored["sources"]["context_parallel"] = "planner"
    (tmp_path / "plan.json").write_text(json.dumps(stored))
    run = launch(model, tmp_path, variables, "--plan", "plan.json").ends_with(0)
    assert "padded on the left" in run.said
    assert [(rank["context_parallel"], rank["global_batch"]) for rank in run.record["ranks"]] == [(1, 8)] * 2


@slow
def test_launch_sh_runs_the_ring_with_trl(tiny, tmp_path):
    model = tiny / "model"
    job = Job(model=str(model), gpu_type="cpu", gpus=2, seq_len=61, global_batch=8, trainer="trl", **RING_JOB)
    write_folder(tmp_path / "plan", render_files(make_plan(job)))
    command = ["-m", "trl.scripts.sft", "--model_name_or_path", model, "--dataset_name", tiny / "data"]
    command += ["--output_dir", "out", "--max_steps", 2, "--logging_steps", 1, "--learning_rate", "1e-2"]
    alone = ("--per_device_train_batch_size", 8, "--max_length", 61, "--bf16", "false", "--use_cpu")
    run_in_one_process(tmp_path / "plain", *command, *alone)
    words = ["bash", tmp_path / "plan" / "launch.sh", "-m", "ckptlaunch.runtime.cpu", *command]
    done = subprocess.run(
        list(map(str, words)), cwd=tmp_path, env=torchrun_environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-6000:]
    assert logged_losses(tmp_path / "out") == pytest.approx(
        logged_losses(tmp_path / "plain" / "out"), abs=1e-4
    )
