"""A resumed run takes its newest complete checkpoint, and a failed save costs it no earlier one."""

import json
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from safetensors.torch import load_file

from ckptlaunch.runtime.checkpoint_files import damage, own_checkpoints, stamp
from tests.support.commands import cli, refusal
from tests.support.launching import (
    DISTURBED,
    TRAINING,
    Launch,
    assert_trained_undisturbed,
    full_job,
    launch_environment,
    logged_losses,
    run_command,
    steps_taken,
)

slow = pytest.mark.slow
KEEP_ONE = ("--save_total_limit", 1)


def job(tiny, *options, script=()):
    arguments = ("--model_name_or_path", tiny / "model", *TRAINING, "--save_steps", 2, *script)
    return (*full_job(tiny), *options, DISTURBED, *arguments)


def two_ranks(strategy):
    return ("--gpus", 2, "--strategy", strategy)


def checkpoints(folder):
    return sorted(path.name for path in (folder / "out").glob("checkpoint-*"))


def assert_same_weights(folder, other, tiny):
    """To within a hundredth of how far training has moved them."""
    start = load_file(tiny / "model" / "model.safetensors")
    ours, theirs = (load_file(each / "out" / "model.safetensors") for each in (folder, other))
    for name in theirs:
        assert (ours[name] - theirs[name]).abs().mean() <= (theirs[name] - start[name]).abs().mean() / 100


def as_the_release_wrote_it(folder):
    for path in folder.glob("out/*/.ckptlaunch.json"):
        path.unlink()
    listing = json.loads((folder / "run" / "checkpoints.json").read_text())
    del listing["1"]["run"], listing["1"]["job"]
    (folder / "run" / "checkpoints.json").write_text(json.dumps(listing))


@pytest.mark.parametrize(
    ("ranks", "released"),
    [
        ((), False),
        pytest.param((), True, marks=slow),
        pytest.param(two_ranks("fsdp"), False, marks=slow),
        pytest.param(two_ranks("zero2"), True, marks=slow),
    ],
)
def test_a_kill_just_as_the_noted_checkpoint_is_removed(tiny, tmp_path, ranks, released):
    command = job(tiny, *ranks, "--resume", script=KEEP_ONE)
    Launch(tmp_path, *command, variables={"KILL_AFTER_REMOVING": "checkpoint-2"}).ends_with(137)
    assert checkpoints(tmp_path) == ["checkpoint-4"]
    if released:
        as_the_release_wrote_it(tmp_path)
    assert "resuming from out/checkpoint-4" in Launch(tmp_path, *command).ends_with(0).said
    assert steps_taken(tmp_path) == [1, 2, 3, 4, 5, 6]
    assert_trained_undisturbed(tmp_path, tiny)


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    """A run that has left checkpoints 2, 4 and 6."""
    return Launch(tmp_path_factory.mktemp("finished"), *job(tiny)).ends_with(0).folder


@pytest.fixture
def copy(finished, here):
    return shutil.copytree(finished, here, dirs_exist_ok=True)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("harm", [cut_short, lambda path: path.write_bytes(b""), lambda path: path.unlink()])
@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt", "rng_state.pth", "trainer_state.json"])
def test_a_file_that_is_lost_or_cut_short_is_noticed(copy, name, harm, released):
    checkpoint = copy / "out" / "checkpoint-6"
    if released:
        as_the_release_wrote_it(copy)
    assert damage(checkpoint, ranks=1) is None
    harm(checkpoint / name)
    assert damage(checkpoint, ranks=1)


def test_weights_that_a_run_without_ckptlaunch_saved_over_are_noticed(copy):
    shutil.copy("out/checkpoint-2/model.safetensors", "out/checkpoint-6")
    assert damage(copy / "out" / "checkpoint-6", ranks=1) == "model.safetensors is not as it was saved"


def test_another_job_is_refused_even_after_a_dry_run_has_replaced_the_plan(tiny, copy):
    other = ("run", "--gpu-type", "cpu", "--out", "run", "--resume", *full_job(tiny, global_batch=16))
    script = (DISTURBED, "--model_name_or_path", tiny / "model", *TRAINING)
    assert cli(*other, "--dry-run", *script).exit_code == 0
    assert "has global_batch 8, and this one 16" in refusal(*other, *script)


def own_steps(folder, older_are_removed=False, **change):
    noted = json.loads((folder / "run" / "checkpoints.json").read_text())["1"] | change
    found = own_checkpoints(noted, Path("out"), older_are_removed)
    return [int(path.name.partition("-")[2]) for path in found]


def test_another_runs_checkpoints_are_never_taken(copy):
    assert own_steps(copy) == own_steps(copy, path="out/checkpoint-2") == [6, 4, 2]
    stamp(shutil.copytree(copy / "out" / "checkpoint-6", copy / "out" / "checkpoint-8"), run=1)
    stamp(copy / "out" / "checkpoint-6", run=1)
    (copy / "out" / "checkpoint-4" / ".ckptlaunch.json").unlink()
    assert own_steps(copy) == [2]


def test_a_released_run_takes_only_what_it_must_have_saved_next(copy):
    as_the_release_wrote_it(copy)
    assert own_steps(copy, path="out/checkpoint-4") == [6, 4]
    (copy / "out" / "checkpoint-4" / "trainer_state.json").touch()  # so checkpoint-6 is an older run's
    assert own_steps(copy, path="out/checkpoint-4") == [4]
    shutil.rmtree("out/checkpoint-4")
    assert own_steps(copy, path="out/checkpoint-4") == [4]  # no Trainer removed it
    assert own_steps(copy, older_are_removed=True, path="out/checkpoint-4") == [6, 4]


@slow
def test_a_damaged_checkpoint_is_passed_over_and_with_none_left_the_run_stops(tiny, copy):
    cut_short(copy / "out" / "checkpoint-6" / "optimizer.pt")
    run = Launch(copy, *job(tiny, "--resume")).ends_with(0)
    assert "passing over out/checkpoint-6: optimizer.pt is not as it was saved" in run.said
    assert steps_taken(copy)[6:] == [5, 6]
    assert_trained_undisturbed(copy, tiny)

    for path in copy.glob("out/*/optimizer.pt"):
        path.unlink()
    assert "cannot resume" in Launch(copy, *job(tiny, "--resume")).ends_with(2).said
    assert len(steps_taken(copy)) == 8


@slow
def test_a_stage_whose_checkpoints_a_later_one_replaced_is_repeated_without_saving(tiny, tmp_path):
    command, stages = job(tiny, "--resume"), {"STAGES": "2"}
    whole = Launch(tmp_path / "whole", *command, variables=stages).ends_with(0).folder
    stopped = shutil.copytree(
        whole, tmp_path / "stopped", ignore=shutil.ignore_patterns("checkpoint-6", "steps.txt")
    )
    Launch(stopped, *command, variables=stages).ends_with(0)
    assert steps_taken(stopped) == [1, 2, 3, 4, 5, 6, 5, 6]
    assert_same_weights(stopped, whole, tiny)


@slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero2"])
def test_a_rank_that_cannot_write_its_part_costs_no_earlier_checkpoint(tiny, tmp_path, strategy):
    command = job(tiny, *two_ranks(strategy), "--resume", script=KEEP_ONE)
    run = Launch(tmp_path, *command, variables={"FULL_AT": "4"}).ends_with(1)
    assert (run.record["diagnosis"]["cause"], run.record["diagnosis"]["rank"]) == ("disk-full", 1)
    assert "resuming from out/checkpoint-2" in Launch(tmp_path, *command).ends_with(0).said
    assert_trained_undisturbed(tmp_path, tiny)


@slow
def test_a_disk_that_fills_during_a_save_costs_no_earlier_checkpoint(tiny, tmp_path):
    if subprocess.run(["sh", "-c", "unshare -Urm true"], capture_output=True).returncode:
        pytest.skip("this machine allows no namespaces")
    disk = tmp_path / "disk"
    disk.mkdir()
    run = shlex.join(run_command(disk, *job(tiny, "--resume", "--micro-batch", 8, script=KEEP_ONE)))
    session = f"""mount -t tmpfs -o size=32m small disk && cd disk || exit 9
        FILL_AT=4 {run}; echo "first: $?"
        rm out/filler
        {run}; echo "second: $?"
        cp -r out steps.txt .."""
    done = subprocess.run(
        ["unshare", "-Urm", "sh", "-c", session],
        cwd=tmp_path,
        env=launch_environment(),
        capture_output=True,
        text=True,
    )
    assert ("first: 1" in done.stdout, "second: 0" in done.stdout) == (True, True), done.stderr[-6000:]
    assert "the disk or the quota is full" in " ".join(done.stderr.split())
    assert steps_taken(tmp_path) == [1, 2, 3, 4, 3, 4, 5, 6]
    assert_trained_undisturbed(tmp_path, tiny)


SHARDED_SAVES = ("--accelerate", "{fsdp_config: {fsdp_state_dict_type: SHARDED_STATE_DICT}}")


@slow
@pytest.mark.parametrize(
    ("optimizer", "options", "variables"),
    [
        ("sgd", (), {}),
        ("sgd", SHARDED_SAVES, {}),
        ("adagrad", (), {}),
        ("rmsprop", (), {}),
        ("adamw_torch", (), {"UNUSED_UNTIL": "5"}),
    ],
)
def test_a_retry_under_fsdp2_resumes_each_optimizer(tiny, tmp_path, optimizer, options, variables):
    pins = ("--micro-batch", 2, "--activation-checkpointing", "full", "--offload", "none")
    command = job(tiny, *two_ranks("fsdp"), *pins, "--retries", 1, *options, script=("--optim", optimizer))
    retried = (
        Launch(tmp_path / "retried", *command, variables=variables | {"OOM_AT": "4"}).ends_with(0).folder
    )
    assert steps_taken(retried) == [1, 2, 3, 3, 4, 5, 6]
    whole = Launch(tmp_path / "whole", *command, variables=variables).ends_with(0).folder
    assert logged_losses(retried / "out") == pytest.approx(logged_losses(whole / "out"), abs=1e-4)
    if not options:
        assert_same_weights(retried, whole, tiny)
