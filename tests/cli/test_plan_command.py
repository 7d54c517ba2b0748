"""How a plan and the help read at a terminal."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from tests.support.commands import cli


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
@pytest.mark.parametrize(
    "job",
    [("--model", "70b", "--gpus", "8", "--mode", "qlora"), ("--model", "70b", "--host-memory", "16GiB")],
)
def test_a_plan_reads_well_in_a_pipe(job, encoding):
    command = [sys.executable, "-m", "ckptlaunch", "plan", *job]
    done = subprocess.run(
        command, capture_output=True, encoding=encoding, env=os.environ | {"PYTHONIOENCODING": encoding}
    )
    lines = done.stdout.splitlines()
    assert lines[0].startswith("Fits" if done.returncode == 0 else "Does not fit")
    assert max(map(len, lines)) <= 80
    assert len(lines) <= 45
    assert not any(mark in done.stdout for mark in "\x1b?")
    assert any(line.startswith("  |") and line.count("|") == 2 for line in lines)
    assert "Next:" in lines


def test_the_next_command_after_a_miss_fits(here):
    command = (
        cli("plan", "--model", "70b", "--host-memory", "16GiB")
        .stdout.partition("Next:")[2]
        .replace("\\\n", "")
    )
    assert json.loads(cli(*shlex.split(command)[1:], "--json").stdout)["fits"] is True


def test_help_starts_with_the_everyday_options():
    text = cli("plan", "--help").stdout
    assert (
        text.index("ckptlaunch plan --model")
        < text.index("--gpu-type VALUE")
        < text.index("What to train")
        < text.index("--strategy")
    )


def test_a_long_path_is_printed_in_one_piece(here):
    folder = here / ("long-" * 20) / "plan"
    said = cli("plan", "--model", "1b", "--out", folder).output
    assert [line for line in said.splitlines() if "long-" in line and str(folder) not in line] == []
    assert str(folder) in said
