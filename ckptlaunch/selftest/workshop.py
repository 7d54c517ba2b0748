"""The scratch folder of a selftest, and the processes that it starts there."""

import os
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ckptlaunch import Job, make_plan
from ckptlaunch.common.cache import CACHE_VARIABLE
from ckptlaunch.common.own_files import read_json
from ckptlaunch.common.run_folder import RunFolder
from ckptlaunch.common.secrets import hide
from ckptlaunch.common.writing import write_atomically, write_report
from ckptlaunch.job.schema import flag, spelled
from ckptlaunch.launch.command import launch_variables
from ckptlaunch.launch.guardian import GRACE_SECONDS
from ckptlaunch.launch.nodes import Node
from ckptlaunch.libraries.script import read_script
from ckptlaunch.libraries.understanding import doubts_about
from ckptlaunch.libraries.variables import HUB_KERNELS
from ckptlaunch.selftest.results import CheckFailedError
from ckptlaunch.selftest.subject import Subject
from ckptlaunch.selftest.task_files import TASK
from ckptlaunch.selftest.tiny_weights import write_model

_LONGEST_ERROR = 400
_OURS = {
    "HF_HUB_OFFLINE": "1",
    HUB_KERNELS: "0",
    "OMP_NUM_THREADS": "1",
}
# In a pod of a larger job, these would make one plain process wait for the other pods.
_OF_AN_OUTER_JOB = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class Workshop:
    def __init__(self, folder: Path, subject: Subject, timeout: int) -> None:
        self.folder = folder
        self.subject = subject
        self.timeout = timeout
        self.model = folder / "model"
        self.found_variables: dict[str, str] = {}  # what a launch turned out to need on this machine
        self._running: set[subprocess.Popen[str]] = set()
        self._is_closed = False
        self._lock = threading.Lock()
        write_model(self.model)

    def folder_for(self, name: str, task: Mapping[str, Any]) -> Path:
        folder = self.folder / name
        folder.mkdir(exist_ok=True)
        write_report(folder / TASK, task)
        return folder

    def launch(self, folder: Path, job: Mapping[str, Any], module: str, *options: str) -> dict[str, Any]:
        """Runs a module of `child` through `ckptlaunch run`, and returns the record. Raises CheckFailedError."""
        run_folder = RunFolder(folder / "run")
        script = read_script(["-m", _in_child(module)])
        # The script is our own. Vouching for it spares each launch a rehearsal.
        job = {**job, "understood": doubts_about(script, job).names}
        flags = [word for key, value in job.items() for word in (flag(key), spelled(value))]
        words = ["-m", "ckptlaunch", "run", "--out", str(run_folder.path), "--retries", "0", *flags, *options]
        exit_code, output = self._run(folder, [*words, *script.command], {}, self.timeout)
        record: dict[str, Any] = read_json(run_folder.record.path) or {}
        if exit_code == 0:
            return record
        if diagnosis := record.get("diagnosis"):
            parts = (diagnosis["summary"], diagnosis["error"], diagnosis["explanation"])
            raise CheckFailedError(" ".join(part[:_LONGEST_ERROR] for part in parts if part))
        refusal = output.rpartition("Error: ")[2]
        raise CheckFailedError(f"The launch ended with exit code {exit_code}: {_ending(refusal)}")

    def run_alone(self, folder: Path, module: str, extra_seconds: int = 0) -> None:
        """Runs a module of `child` as one plain process, on the first card. Raises CheckFailedError."""
        job = Job(model=self.model, env=self.found_variables, **self.subject.job_keys(1))
        variables = launch_variables(make_plan(job).spec, Node())
        values = {name: value for name, (value, _) in variables.items()}
        exit_code, output = self._run(folder, ["-m", _in_child(module)], values, self.timeout + extra_seconds)
        if exit_code:
            last_line = output.rstrip().rpartition("\n")[2]
            raise CheckFailedError(f"The process ended with exit code {exit_code}: {_ending(last_line)}")

    def close(self) -> None:
        """Ends what is running, and starts nothing more."""
        with self._lock:
            self._is_closed = True
            for process in self._running:
                process.terminate()

    def _run(
        self, folder: Path, words: Sequence[str], variables: Mapping[str, str], timeout: int
    ) -> tuple[int, str]:
        inherited = {name: value for name, value in os.environ.items() if name not in _OF_AN_OUTER_JOB}
        own_cache = {CACHE_VARIABLE: str(self.folder / "cache")}
        with self._lock:
            if self._is_closed:
                raise CheckFailedError("The selftest was stopped.")
            process = subprocess.Popen(
                [sys.executable, *words],
                cwd=folder,
                env={**inherited, **variables, **_OURS, **own_cache},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
            self._running.add(process)
        try:
            output, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            _keep(folder, _output_once_ended(process))
            raise CheckFailedError(
                f"It had not finished after {timeout} s. It hangs, or this machine needs a longer --timeout."
            ) from None
        except BaseException:
            _output_once_ended(process)
            raise
        finally:
            with self._lock:
                self._running.remove(process)
        _keep(folder, output)
        return process.returncode, output


def _in_child(module: str) -> str:
    return f"ckptlaunch.selftest.child.{module}"


def _output_once_ended(process: subprocess.Popen[str]) -> str:
    """`run` passes SIGTERM on to its ranks, and its guardian ends them even if `run` is killed."""
    process.terminate()
    try:
        return process.communicate(timeout=2 * GRACE_SECONDS)[0]
    except subprocess.TimeoutExpired:
        process.kill()
        return ""


def _keep(folder: Path, output: str) -> None:
    write_atomically(folder / "output.txt", hide(output))


def _ending(text: str) -> str:
    return " ".join(hide(text).split())[-_LONGEST_ERROR:]
