"""A full or closed output, and paths that cannot be read, end in one line and never in a traceback."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.commands import refusal

# Root reads anything, unless it gives up these two capabilities.
AS_A_USER = ("setpriv", "--bounding-set=-dac_override,-dac_read_search") if os.geteuid() == 0 else ()


def in_a_shell(line, prefix=()):
    command = [*prefix, "bash", "-c", f'"$0" -m ckptlaunch {line}', sys.executable]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("line", ["plan --model 1b --json", "compare --model 1b --mode lora", "--help"])
def test_a_full_output(here, line):
    done = in_a_shell(f"{line} >/dev/full")
    assert done.returncode == 2
    assert done.stderr.startswith("Error: Cannot write the output: No space left on device.")
    assert done.stderr.count("\n") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize(("redirection", "exit_code"), [(">&-", 0), (">/dev/full 2>&1", 2)])
def test_an_output_that_takes_no_message(here, redirection, exit_code):
    done = in_a_shell(f"plan --model 1b {redirection}")
    assert (done.returncode, done.stderr) == (exit_code, "")


@pytest.mark.parametrize(
    "line", ["plan --plan shut", "plan --model shut", "check shut", "plan shut/train.py"]
)
def test_an_unreadable_folder(here, line):
    if AS_A_USER and (not shutil.which("setpriv") or subprocess.run([*AS_A_USER, "true"]).returncode):
        pytest.skip("root cannot give up its right to read everything")
    (here / "shut").mkdir(mode=0)
    done = in_a_shell(line, AS_A_USER)
    (here / "shut").chmod(0o700)
    assert done.returncode == 2
    assert done.stderr.startswith("Error: ")
    assert "shut" in done.stderr
    assert "Permission denied" in done.stderr


@pytest.mark.parametrize("option", ["--plan", "--job", "--model", "--out"])
def test_a_name_that_is_too_long(here, option):
    model = () if option == "--model" else ("--model", "1b")
    assert "x" * 20 in refusal("plan", *model, option, "x" * 300)
