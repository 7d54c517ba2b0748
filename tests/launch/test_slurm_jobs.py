"""job.sbatch on a real SLURM."""

import json
import re
import subprocess

import pytest

from tests.support import slurm_cluster
from tests.support.commands import cli, refusal
from tests.support.launching import (
    DISTURBED,
    DYING,
    TRAINING,
    assert_trained_undisturbed,
    full_job,
    launch_environment,
    running_in,
    steps_taken,
    wait_for,
)
from tests.support.paths import SCRIPTS
from tests.support.planted_text import leaks
from tests.support.tiny_model import TINY_PARAMETERS


@pytest.fixture(scope="module")
def slurm_conf():
    if not slurm_cluster.can_start():
        pytest.skip("needs root, slurmctld, slurmd, munge, and a host name that resolves to loopback")
    with slurm_cluster.cluster() as config:
        yield config


@pytest.fixture
def slurm(slurm_conf, here, monkeypatch):
    """Runs one of SLURM's commands in the test's folder, and returns its output."""
    monkeypatch.setenv("SLURM_CONF", str(slurm_conf))

    def call(*command):
        words = [str(word) for word in command]
        return subprocess.run(
            words, env=launch_environment(), capture_output=True, text=True, check=True
        ).stdout.strip()

    return call


def wait_until(slurm, folder, condition):
    wait_for(lambda: condition() or not slurm("squeue", "--noheader"), 300)
    assert condition(), "".join(path.read_text() for path in folder.glob("slurm-*.out"))[-6000:]


def assert_ends(slurm, folder, job, *facts):
    wait_for(lambda: not slurm("squeue", "--noheader"), 300)
    shown = slurm("scontrol", "show", "job", job).split()
    assert set(facts) <= set(shown), (folder / f"slurm-{job}.out").read_text()[-6000:]


def training(tiny):
    job = (*full_job(tiny), "--gpu-type", "cpu", "--nodes", 2, "--strategy", "fsdp")
    script = (DISTURBED, "--model_name_or_path", tiny / "model", *TRAINING, "--save_strategy", "no")
    return (*job, "--slurm", "--slurm-option", "partition=train"), (*script, "--dataloader_num_workers", 1)


def test_job_sbatch_trains_on_two_nodes_and_outlasts_its_time_limit(slurm, tiny, here):
    job, script = training(tiny)
    assert cli("plan", *job, "--slurm-setup", "export PAUSE_AT=2", "--out", "written").exit_code == 0
    folder = (here / "written").rename(here / "moved elsewhere")
    number = slurm("sbatch", "--parsable", folder / "job.sbatch", *script)
    wait_until(slurm, here, (here / "paused-2").exists)
    slurm("scancel", "--batch", "--signal=USR1", number)  # what --signal sends before the time limit

    assert_ends(slurm, here, number, "JobState=COMPLETED", "Restarts=1", "NumNodes=2")
    record = json.loads((folder / f"job-{number}" / "record.json").read_text())
    assert [(rank["strategy"], rank["local_parameters"]) for rank in record["ranks"]] == [
        ("fsdp", TINY_PARAMETERS // 2)
    ] * 2
    assert steps_taken(here) == [1, 2, 3, 4, 5, 6]
    assert_trained_undisturbed(here, tiny)
    assert running_in(here) == []


@pytest.mark.slow
def test_a_submitted_job_that_is_preempted_saves_and_resumes(slurm, tiny, here):
    job, script = training(tiny)
    result = cli("run", *job, "--env", "PAUSE_AT=4", "--out", "run", *script)
    number = re.fullmatch(r"Submitted batch job (\d+)\n", result.stdout)[1]
    wait_until(slurm, here, (here / "paused-4").exists)
    slurm("scontrol", "requeue", number)  # as preemption does: SIGTERM to every process, then the queue

    assert_ends(slurm, here, number, "JobState=COMPLETED", "Restarts=1")
    assert steps_taken(here) == [1, 2, 3, 4, 5, 6]
    assert_trained_undisturbed(here, tiny)


@pytest.mark.slow
def test_a_failing_job_keeps_its_exit_code_and_is_not_requeued(slurm, here):
    job = ("--slurm", "--gpu-type", "cpu", "--nodes", 2, "--strategy", "ddp", "--out", "run")
    assert "sbatch refused the job" in refusal(
        "run", *job, "--slurm-option", "partition=none", *DYING, "survive"
    )
    number = cli("run", *job, "--slurm-option", "partition=train", *DYING, "oom_killer").stdout.split()[-1]
    assert_ends(slurm, here, number, "JobState=FAILED", "Restarts=0", "ExitCode=137:0")


@pytest.mark.slow
def test_a_secret_reaches_a_submitted_job_and_none_of_its_files(slurm, here, tmp_path_factory):
    given, key = tmp_path_factory.mktemp("rank") / "given.json", "9f86d081884c7d659a2feaa0c55ad015"
    job = ("--slurm-option=partition=train", "--gpu-type=cpu", "--trainer=custom", "--strategy=single")
    variables = ("--env", f"WANDB_KEY={key}", "--env", "NAMES_TO_TELL=WANDB_KEY")
    result = cli("run", *job, *variables, SCRIPTS / "tells_secrets.py", given, "--password", key[::-1])
    assert result.exit_code == 0, result.output
    assert_ends(slurm, here, result.stdout.split()[-1], "JobState=FAILED")
    assert json.loads(given.read_text()) == {
        "arguments": ["--password", key[::-1]],
        "variables": {"WANDB_KEY": key},
    }
    assert leaks(key, result.output, here) == leaks(key[::-1], result.output, here) == []
