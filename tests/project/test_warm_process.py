"""A forked Python is what a new one would be, apart from the libraries that it already holds."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch

REPORT = """\
import json, os, sys, tempfile
print(json.dumps({
    "forked": "torch" in sys.modules,
    "own_modules": [name for name in sys.modules if name.startswith("ckptlaunch")],
    "parent": os.getppid(),
    "leads_session": os.getsid(0) == os.getpid(),
    "descriptors": sorted(os.listdir("/proc/self/fd")),
    "arguments": sys.argv,
    "path": sys.path,
    "folder": os.getcwd(),
    "temporary_folder": tempfile.gettempdir(),
    "input": sys.stdin.read(),
}))
"""


@pytest.fixture(autouse=True)
def _only_where_processes_are_forked(request):
    if request.config.getoption("--cold") or sys.platform != "linux" or torch.cuda.is_available():
        pytest.skip("every process starts cold here")


def run(folder, program, *interpreter_flags, **variables):
    """Any flag for the interpreter makes it a cold start."""
    (folder / "script.py").write_text(program)
    return subprocess.run(
        [sys.executable, *interpreter_flags, "script.py", "an argument"],
        cwd=folder,
        env=os.environ | variables,
        input="some input",
        capture_output=True,
        text=True,
        start_new_session=True,
    )


def is_forked(folder, **variables):
    return json.loads(run(folder, REPORT, **variables).stdout)["forked"]


def test_a_fork_sees_what_a_new_python_sees(tmp_path):
    variables = {"TMPDIR": str(tmp_path), "PYTHONPATH": str(tmp_path / "site")}
    forked = json.loads(run(tmp_path, REPORT, **variables).stdout)
    cold = json.loads(run(tmp_path, REPORT, "-q", **variables).stdout)
    assert (forked.pop("forked"), cold.pop("forked")) == (True, False)
    assert forked == cold


@pytest.mark.parametrize(
    ("program", "exit_code"),
    [
        ("raise SystemExit(7)", 7),
        ("raise SystemExit('a message')", 1),
        ("{}['labels']", 1),
        ("raise KeyboardInterrupt", -signal.SIGINT),
        ("import signal; signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM),
        ("import atexit; atexit.register(print, 'at exit')", 0),
        ("import threading; threading.Timer(0.2, print, ['from a thread']).start()", 0),
    ],
)
def test_a_fork_ends_as_a_new_python_ends(tmp_path, program, exit_code):
    forked, cold = run(tmp_path, program), run(tmp_path, program, "-q")
    assert forked.returncode == cold.returncode == exit_code
    assert forked.stdout == cold.stdout
    assert forked.stderr.splitlines()[-1:] == cold.stderr.splitlines()[-1:]


def test_forks_draw_different_random_numbers(tmp_path):
    program = "import numpy, torch; print(torch.rand(1).item(), numpy.random.rand())"
    first, second = (set(run(tmp_path, program).stdout.split()) for _ in range(2))
    assert len(first | second) == 4


def test_a_variable_that_is_read_on_import_makes_a_cold_start(tmp_path):
    assert is_forked(tmp_path, RANK="1")
    assert not is_forked(tmp_path, HF_HUB_CACHE=str(tmp_path))


@pytest.mark.cold
def test_a_test_can_ask_for_cold_starts(tmp_path):
    assert not is_forked(tmp_path)


def test_a_warning_from_ckptlaunch_is_an_error_here_and_in_a_fork(tmp_path):
    program = (
        "import warnings; warnings.warn_explicit('ours', UserWarning, 'file', 1, module='ckptlaunch.cli')"
    )
    assert run(tmp_path, program).returncode == 1
    with pytest.raises(UserWarning, match="ours"):
        exec(program)
