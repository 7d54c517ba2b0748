"""No command replaces or deletes what ckptlaunch did not write, or touches the folder of a live run."""

import errno
import fcntl
import json
import os
import shutil
import signal

import pytest

from ckptlaunch.common.run_folder import RunFolder
from ckptlaunch.launch.folder_lock import claimed
from tests.compatibility.release import RELEASE
from tests.support.commands import cli, refusal
from tests.support.launching import DYING, Launch, running_in
from tests.support.paths import EXAMPLE

ONE_RANK = ("--strategy", "single")
RUN = ("run", "--gpu-type", "cpu", *ONE_RANK, "--out", "exp")
PLAN = ("plan", "--model", "1b", "--out", "exp")
WRITERS = {
    "plan": PLAN,
    "plan-overwrite": (*PLAN, "--overwrite"),
    "check": ("check", "--model", "1b", "--out", "exp", RELEASE / "plans" / "fsdp2" / "accelerate.yaml"),
    "dry-run": (*RUN, "--dry-run", *DYING, "survive"),
    "slurm": (
        "run",
        "--slurm",
        "--dry-run",
        "--gpu-type",
        "h100",
        "--model",
        "Qwen/Qwen3-0.6B",
        "--mode",
        "full",
        "--seq-len",
        64,
        "--out",
        "exp",
        EXAMPLE,
    ),
    "run": (*RUN, *DYING, "survive"),
}
RELEASED_RECORD = json.loads((RELEASE / "run" / "record.json").read_text())


def contents(folder):
    """Every name below a folder, with the bytes of a file or the target of a link."""
    return {
        str(path.relative_to(folder)): path.readlink()
        if path.is_symlink()
        else path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
    }


@pytest.fixture
def exp(here):
    (here / "exp").mkdir()
    return here / "exp"


@pytest.mark.parametrize("options", [(), ("--resume", "--overwrite")])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("record.json", '{"format": 1, "accuracy": 0.9}'),
        ("record.json", json.dumps(RELEASED_RECORD | {"note": "the best so far"})),
        ("checkpoints.json", '{"1": {"path": "best.pt", "step": 4}}'),
        ("checkpoints.json", "{}"),
        ("retries.json", "[" * 10_000),
        ("findings.json", '[{"job": "a finding of mine"}]'),
        ("run.log", "what my own launcher printed\n"),
    ],
    ids=lambda value: value[:16],
)
def test_a_users_file_under_a_runs_name_stops_the_run_and_stays(exp, name, text, options):
    (exp / name).write_text(text)
    assert f"{name}: edited, or not written by ckptlaunch" in refusal(*RUN, *options, *DYING, "survive")
    assert contents(exp) == {name: text.encode()}


@pytest.mark.parametrize("name", ["record.json", "run.log", "launch.sh"])
@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: path.symlink_to("../elsewhere")])
def test_so_does_a_folder_a_pipe_or_a_link(here, exp, name, make):
    make(exp / name)
    before = contents(here)
    assert f"{name}: edited, or not written by ckptlaunch" in refusal(*WRITERS["run"])
    assert contents(here) == before


def test_a_link_to_a_plans_own_file_stays_a_link(here, exp):
    assert cli(*PLAN).exit_code == 0
    (exp / "accelerate.yaml").rename(here / "shared.yaml")
    (exp / "accelerate.yaml").symlink_to("../shared.yaml")
    assert cli(*PLAN).exit_code == 0
    assert "accelerate.yaml: edited" in refusal(*PLAN, "--gpus", 2, "--strategy", "zero3")
    assert (exp / "accelerate.yaml").is_symlink()


def test_a_run_leaves_a_users_ranks_folder_and_takes_over_the_releases_files(tmp_path):
    folder = shutil.copytree(RELEASE / "run", tmp_path / "run")
    (folder / "ranks").mkdir()
    for name in ("rank-0.json", "node.json", "stop", "scores.csv"):
        (folder / "ranks" / name).write_text('{"exit_code": 1}')
    before = contents(folder / "ranks")
    run = Launch(tmp_path, *ONE_RANK, *DYING, "survive").ends_with(0)
    assert contents(folder / "ranks") == before
    assert (run.record["outcome"], run.record["retries"]) == ("ok", [])
    assert not {"checkpoints.json", "retries.json", ".ckptlaunch"} & contents(folder).keys()
    assert RunFolder(folder).users_files() == []  # so the next run may have the folder


@pytest.mark.slow
def test_a_file_that_the_script_writes_into_the_run_folder_stays(tmp_path):
    (tmp_path / "train.py").write_text("open('run/record.json', 'w').write('[0.9]')")
    run = Launch(tmp_path, *ONE_RANK, "--trainer", "custom", "train.py").ends_with(0)
    assert run.record == [0.9]
    assert "record.json could not be written: it is not ckptlaunch's" in run.said


@pytest.mark.parametrize("command", WRITERS.values(), ids=WRITERS)
def test_no_command_writes_into_a_locked_folder(exp, command):
    shutil.copytree(RELEASE / "run", exp, dirs_exist_ok=True)
    with (exp / "run.log").open("ab") as log:
        fcntl.flock(log, fcntl.LOCK_EX)  # as a run of any release does
        before = contents(exp)
        assert "Another run is using exp." in refusal(*command)
    assert contents(exp) == before


def test_a_live_run_is_noticed_on_a_file_system_without_locks(exp, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with claimed(RunFolder(exp)):
        assert "Another run is using exp." in refusal(*PLAN)
    assert contents(exp) == {"run.log": b""}
    assert cli(*PLAN).exit_code == 0


def test_the_plan_of_a_live_slurm_job_is_not_changed(exp):
    assert cli(*PLAN).exit_code == 0
    with claimed(RunFolder(exp / "job-7")):
        assert cli(*PLAN).exit_code == 0
        assert "Another run is using exp/job-7." in refusal(*PLAN, "--seq-len", 512)
    assert cli(*PLAN, "--seq-len", 512).exit_code == 0


@pytest.mark.slow
def test_the_next_run_waits_for_the_ranks_of_one_that_was_killed(tmp_path):
    killed = Launch(tmp_path, *ONE_RANK, *DYING, "wait_deaf")
    killed.wait_until(lambda: any(tmp_path.glob("waiting-*")))
    killed.process.kill()
    killed.ends_with(-signal.SIGKILL)
    Launch(tmp_path, *ONE_RANK, "--resume", *DYING, "survive", name="next").ends_with(0)
    assert running_in(tmp_path) == []
