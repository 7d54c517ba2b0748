"""A run ends when its ranks do, whatever their children do and however much they print."""

import os
import subprocess

import psutil
import pytest

from ckptlaunch.launch.output import STDOUT, Log, OutputRelay
from tests.support.launching import Launch, launch_environment, run_command, running_in
from tests.support.paths import SCRIPTS

WITH_CHILDREN = ("--trainer", "custom", SCRIPTS / "with_children.py")
ONE_RANK = ("--strategy", "single")
TWO_RANKS = ("--gpus", 2, "--strategy", "ddp")
MIB = 2**20
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("ranks", "way"),
    [
        (ONE_RANK, "leaves_processes"),
        pytest.param((*ONE_RANK, "--resume"), "leaves_processes", marks=slow),
        pytest.param(TWO_RANKS, "leaves_processes", marks=slow),
        pytest.param(ONE_RANK, "leaves_a_deaf_talker", marks=slow),
    ],
)
def test_what_a_script_leaves_running_is_named_and_ended(tmp_path, ranks, way):
    run = Launch(tmp_path, *ranks, *WITH_CHILDREN, way).ends_with(0)
    assert "the script's last words" in run.said
    assert "ending what the script left running" in run.said
    assert running_in(tmp_path) == []


@slow
def test_a_child_that_python_waits_for_finishes_its_work(tmp_path):
    run = Launch(tmp_path, *ONE_RANK, *WITH_CHILDREN, "leaves_a_saver").ends_with(0)
    assert (tmp_path / "saved").exists()
    assert "Python is waiting for its threads" in run.said


@pytest.mark.parametrize(
    ("ranks", "seconds_after"),
    [(ONE_RANK, 0), pytest.param(ONE_RANK, 13, marks=slow), pytest.param(TWO_RANKS, 13, marks=slow)],
)
def test_only_a_ranks_own_exit_counts(tmp_path, ranks, seconds_after):
    run = Launch(tmp_path, *ranks, *WITH_CHILDREN, "has_children_that_fail", seconds_after).ends_with(0)
    assert (run.record["outcome"], run.record["retries"]) == ("ok", [])


def test_output_ends_though_a_process_beyond_reach_holds_the_pipe(tmp_path, capfd):
    with (tmp_path / "log").open("wb", buffering=0) as file:
        relay = OutputRelay(STDOUT, Log(file))
        relay.start()
        os.write(relay.write_end, b"last words")
        relay.finish()
        assert not relay.is_alive()
        os.close(relay.write_end)
    assert (tmp_path / "log").read_text() == "last words\n"
    assert capfd.readouterr().out == "last words"


@slow
@pytest.mark.parametrize("ranks", [ONE_RANK, TWO_RANKS])
def test_one_endless_line_is_streamed_in_bounded_memory(tmp_path, ranks):
    command = run_command(tmp_path, *ranks, *WITH_CHILDREN, "prints_one_endless_line", 200)
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    run = subprocess.Popen(command, cwd=tmp_path, env=launch_environment(), **quiet)
    log = tmp_path / "run" / "run.log"
    sizes = {}  # of each process, from the first output on
    while run.poll() is None:
        if log.exists() and 2 * MIB < log.stat().st_size < 190 * MIB:
            for process in (psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)):
                sizes.setdefault(process.pid, []).append(process.memory_info().rss)
    assert (run.returncode, log.stat().st_size > 200 * MIB) == (0, True)
    log.unlink()
    assert max(max(seen) - seen[0] for seen in sizes.values()) < 50 * MIB
