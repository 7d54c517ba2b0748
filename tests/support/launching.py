"""Start `ckptlaunch run` in the background, watch it, and compare what it trained."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from functools import cache
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests.support.paths import EXAMPLE, SCRIPTS, SUPPORT
from tests.support.pretend_cuda import CARD_VARIABLE, pretend_cards

DISTURBED = SCRIPTS / "disturbed.py"
DYING = ("--trainer", "custom", SCRIPTS / "dying.py")
# Six steps over two epochs, with a decaying rate, so that a wrong resume cannot reach the same weights.
TRAINING = ("--output_dir", "out", "--max_steps", "6", "--learning_rate", "1e-2", "--logging_steps", "1")


def launch_environment():
    return {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def torchrun_environment():
    """For CPU ranks that a stock launcher starts, with nothing listening beyond loopback."""
    site = os.pathsep.join(filter(None, [str(SUPPORT / "loopback_site"), os.environ.get("PYTHONPATH")]))
    return launch_environment() | {"PYTHONPATH": site, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}


def run_command(folder, *arguments):
    on_cpu = () if CARD_VARIABLE in os.environ else ("--gpu-type", "cpu")
    command = [sys.executable, "-m", "ckptlaunch", "run", *on_cpu, "--out", folder / "run", *arguments]
    return list(map(str, command))


@contextlib.contextmanager
def on_pretend_cards(count=2, card="h100"):
    """Meanwhile every process that is started finds these cards, and a `Run` or a `Launch` uses them."""
    if torch.__version__ < "2.9":
        pytest.skip("with the pretend device, this torch crashes as Python exits")
    with mock.patch.dict(os.environ, pretend_cards(count, card)):
        yield


class Run:
    """A real `ckptlaunch run` on CPU ranks or pretend cards, with `folder` as its working directory."""

    def __init__(self, folder, *arguments, exit_code=0):
        folder.mkdir(parents=True, exist_ok=True)
        done = subprocess.run(
            run_command(folder, *arguments),
            cwd=folder,
            env=launch_environment(),
            capture_output=True,
            text=True,
            timeout=600,
        )
        self.folder, self.output = folder, done.stdout + done.stderr
        assert done.returncode == exit_code, self.output[-6000:]
        self.said = " ".join(self.output.split())

    @property
    def record(self):
        return json.loads((self.folder / "run" / "record.json").read_text())

    def each_rank(self, key):
        return [rank[key] for rank in self.record["ranks"]]

    @property
    def losses(self):
        return logged_losses(self.folder / "out")


def logged_losses(output_dir):
    states = [*output_dir.glob("trainer_state.json"), *output_dir.glob("checkpoint-*/trainer_state.json")]
    return [entry["loss"] for entry in json.loads(states[0].read_text())["log_history"] if "loss" in entry]


def full_job(tiny, global_batch=8):
    return ("--model", tiny / "model", "--mode", "full", "--seq-len", 64, "--global-batch", global_batch)


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def running_in(folder):
    """The other live processes that work in a test's own folder."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.cwd() == str(folder) and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return [process for process in found if process != psutil.Process()]


class Launch:
    def __init__(self, folder, *arguments, variables=None, name="terminal", names_out=True):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.terminal = folder, folder / f"{name}.txt"
        command = run_command(folder, *arguments)
        if not names_out:
            del command[command.index("--out") : command.index("--out") + 2]
        with self.terminal.open("w") as terminal:
            self.process = subprocess.Popen(
                command,
                cwd=folder,
                env=launch_environment() | (variables or {}),
                stdout=terminal,
                stderr=terminal,
            )

    @property
    def said(self):
        return " ".join(self.terminal.read_text().split())

    @property
    def record(self):
        return json.loads((self.folder / "run" / "record.json").read_text())

    def wait_until(self, condition):
        wait_for(lambda: condition() or self.process.poll() is not None)
        assert condition(), self.said[-4000:]

    def ends_with(self, exit_code):
        try:
            assert self.process.wait(300) == exit_code, self.terminal.read_text()[-6000:]
        finally:
            self.process.kill()
        return self


@cache
def undisturbed(tiny):
    """The weights that the example script gives in one plain Python process."""
    folder = tiny / "undisturbed"
    folder.mkdir()
    arguments = ("--model_name_or_path", tiny / "model", "--per_device_train_batch_size", "8", "--use_cpu")
    subprocess.run(
        [sys.executable, EXAMPLE, *arguments, *TRAINING], cwd=folder, check=True, capture_output=True
    )
    return load_file(folder / "out" / "model.safetensors")


def assert_trained_undisturbed(folder, tiny):
    ours, theirs = load_file(folder / "out" / "model.safetensors"), undisturbed(tiny)
    # Adam turns rounding noise in a near-zero gradient into a whole step, so single elements may differ.
    # The last and smallest step alone moves the mean by about 5e-4.
    assert torch.cat([(ours[name] - theirs[name]).flatten() for name in theirs]).abs().mean() < 1e-5


def steps_taken(folder):
    """Every step that rank 0 of the disturbed script made, over all launches."""
    return [int(step) for step in (folder / "steps.txt").read_text().split()]
