"""A launch ends as its ranks do, and a signal ends them all."""

import signal
import subprocess
import time

import psutil
import pytest

from tests.support.launching import Run, launch_environment, run_command


@pytest.mark.cold
def test_a_model_with_no_estimate_launches_and_a_failing_rank_sets_the_exit_code(tmp_path):
    script = tmp_path / "graph.py"
    script.write_text(
        "import os, sys, time\nif os.environ['RANK'] == '1':\n    sys.exit(7)\ntime.sleep(60)\n"
    )
    run = Run(
        tmp_path, "--gpus", 2, "--strategy", "ddp", script, "--hub_token", "hf_" + "a" * 30, exit_code=7
    )
    assert "Not estimated" in run.said
    assert run.record["exit_code"] == 7
    assert not any("hf_aaaa" in path.read_text() for path in (tmp_path / "run").iterdir())


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_a_signal_stops_every_rank(tmp_path, number):
    script = tmp_path / "wait.py"
    script.write_text(
        "import os, pathlib, time\npathlib.Path(f'pid-{os.getpid()}').touch()\ntime.sleep(300)\n"
    )
    command = run_command(tmp_path, "--gpus", 2, "--strategy", "ddp", script)
    process = subprocess.Popen(command, cwd=tmp_path, env=launch_environment(), stderr=subprocess.DEVNULL)
    while len(ranks := list(tmp_path.glob("pid-*"))) < 2:
        assert process.poll() is None
        time.sleep(0.2)
    process.send_signal(number)
    assert process.wait(60) == 128 + number
    assert not any(psutil.pid_exists(int(path.name[4:])) for path in ranks)
