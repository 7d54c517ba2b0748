"""Each way of dying gives its exit code and its diagnosis, and leaves nothing running."""

import signal

import psutil
import pytest

from tests.support.launching import DYING, Launch, running_in, wait_for

TWO_RANKS = ("--gpus", 2, "--strategy", "ddp")
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("way", "exit_code", "cause", "words"),
    [
        ("script_error", 1, "script-error", "KeyError: 'labels'"),
        ("gpu_oom", 1, "gpu-oom", "Not retried: with no estimate"),
        ("oom_killer", 137, "host-oom", "Rank 1 was killed by SIGKILL"),
        ("nccl_timeout", 134, "nccl-timeout", "ddp_timeout"),
        pytest.param("disk_full", 1, "disk-full", "No space left on device", marks=slow),
        pytest.param("deepspeed_build", 1, "deepspeed-build", "Error building extension", marks=slow),
        pytest.param("fp16_overflow", 1, "fp16-overflow", "--mixed-precision bf16", marks=slow),
        pytest.param("hang_on_exit", 5, "script-error", "Rank 1 exited with code 5", marks=slow),
    ],
)
def test_the_first_rank_to_fail_is_named_with_its_cause(tmp_path, way, exit_code, cause, words):
    run = Launch(tmp_path, *TWO_RANKS, "--retries", 1, *DYING, way).ends_with(exit_code)
    record = run.record
    assert (record["diagnosis"]["cause"], record["diagnosis"]["rank"]) == (cause, 1)
    assert (record["exit_code"], record["retries"]) == (exit_code, [])
    assert record["outcome"] == ("oom" if way == "gpu_oom" else "failed")
    assert words in run.said[run.said.rindex(record["diagnosis"]["summary"]) :]
    assert record["diagnosis"]["summary"] in (tmp_path / "run" / "run.log").read_text()
    assert "ChildFailedError" not in run.said
    assert running_in(tmp_path) == []


@slow
def test_a_lone_rank_that_is_killed_is_diagnosed_too(tmp_path):
    run = Launch(tmp_path, "--strategy", "single", *DYING, "oom_killer").ends_with(137)
    assert run.record["diagnosis"]["cause"] == "host-oom"
    assert running_in(tmp_path) == []


def waiting(folder, *arguments):
    run = Launch(folder, *arguments)
    run.wait_until(lambda: any(folder.glob("waiting-*")) and "waiting" in run.said.rpartition("dying.py")[2])
    return run


@pytest.mark.parametrize(
    ("number", "way"),
    [
        (signal.SIGTERM, "wait"),
        pytest.param(signal.SIGINT, "wait", marks=slow),
        pytest.param(signal.SIGHUP, "wait", marks=slow),
        pytest.param(signal.SIGTERM, "wait_deaf", marks=slow),
    ],
)
def test_a_signal_stops_everything(tmp_path, number, way):
    run = waiting(tmp_path, *TWO_RANKS, *DYING, way)
    run.process.send_signal(number)
    run.ends_with(128 + number)
    assert run.record["diagnosis"]["cause"] == "interrupted"
    assert running_in(tmp_path) == []


def test_a_run_keeps_its_folder_to_itself_and_leaves_nothing_even_after_sigkill(tmp_path):
    run = waiting(tmp_path, *TWO_RANKS, *DYING, "wait")
    family = psutil.Process(run.process.pid).children(recursive=True)
    assert len(family) >= 7  # the guardian, the launcher, two ranks, their workers and a stray
    listening = [c for process in family for c in process.net_connections() if c.status == "LISTEN"]
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}

    second = Launch(tmp_path, *TWO_RANKS, *DYING, "survive", name="second").ends_with(2)
    assert "Another run is using" in second.said

    run.process.kill()
    run.ends_with(-signal.SIGKILL)
    wait_for(lambda: running_in(tmp_path) == [], seconds=30)


@slow
def test_two_runs_started_together_share_no_port_or_folder(tmp_path):
    runs = [Launch(tmp_path, *TWO_RANKS, *DYING, "wait", name=name, names_out=False) for name in "ab"]
    runs[0].wait_until(lambda: len(list(tmp_path.glob("waiting-*"))) == 2)  # each is named after its port
    for run in runs:
        run.process.terminate()
        run.ends_with(143)
    assert len(list(tmp_path.glob("ckptlaunch-runs/*/record.json"))) == 2
    assert running_in(tmp_path) == []
