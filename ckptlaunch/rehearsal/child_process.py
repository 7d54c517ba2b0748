"""Run a script without weights in a child process, within a memory cap and a time limit."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import yaml

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.run_folder import run_secrets
from ckptlaunch.common.secrets import hide
from ckptlaunch.common.signals import handling_signals
from ckptlaunch.common.units import gib
from ckptlaunch.job import values
from ckptlaunch.libraries.versions import require
from ckptlaunch.planning.plan import Plan
from ckptlaunch.render.plan_files import render_files

MEMORY_VARIABLE, TIME_VARIABLE = "CKPTLAUNCH_REHEARSAL_MEMORY", "CKPTLAUNCH_REHEARSAL_SECONDS"
_OUTPUT_LINES = 12
_QUIET = {
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONDONTWRITEBYTECODE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
    "MLFLOW_TRACKING_URI": "mlruns",  # a local folder, which the overlay takes
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# Whatever started this command may have described another launch.
_NOT_INHERITED = (
    "ACCELERATE_",
    "FSDP_",
    "PARALLELISM_CONFIG_",
    "OMPI_",
    "PMI_",
    "MV2_",
    "WORLD_SIZE",
    "RANK",
    "LOCAL_",
)


class Limits(NamedTuple):
    memory: int
    seconds: float


def read_limits(memory: str | None = None, seconds: str | None = None) -> Limits:
    """From the options, else the environment, which is how `run` and `plan` are told."""
    try:
        return Limits(
            values.memory(
                memory or os.environ.get(MEMORY_VARIABLE) or min(2**33, psutil.virtual_memory().total // 2)
            ),
            values.positive(seconds or os.environ.get(TIME_VARIABLE) or 600),
        )
    except InputError as error:
        raise InputError(f"A rehearsal's limit: {error}") from None


@dataclass(frozen=True)
class Rehearsed:
    stated: dict[str, Any] | None = None  # the job keys that the script sets; None if it never trained
    ran: dict[str, Any] | None = None  # those in force in the trace
    job: dict[str, Any] | None = None  # the plan's job, with what the rank found to differ
    config: dict[str, Any] | None = None
    notes: Sequence[str] = ()
    trace: dict[str, Any] | None = None
    failure: str | None = None  # script, exit, weightless, library or limit
    detail: str = ""

    def why_not(self) -> str:
        """Why the job, or the trace, is missing."""
        if self.failure is None and self.stated is None:
            return "The script ended without training a model on token ids."
        if self.failure is None:
            return "The script stopped training after one step, and a trace needs two."
        heading = {
            "script": "The script raised an error:\n\n",
            "exit": "The script exited before its rehearsal was over:\n\n",
            "weightless": "This code cannot run on fake tensors, which have no values. It may be "
            "fine in a real run:\n\n",
        }
        return heading.get(self.failure, "") + self.detail.rstrip()


def rehearse_script(
    plan: Plan, words: Sequence[str], *, planned: bool, steps: int, limits: Limits, say: Callable[[str], None]
) -> Rehearsed:
    """Unless `planned`, only the plan's GPUs are used, and the script keeps its own settings."""
    try:
        for library in ("torch", "accelerate", "transformers"):
            require(library, "A rehearsal")
    except InputError as error:
        return Rehearsed(failure="library", detail=str(error))
    with tempfile.TemporaryDirectory(prefix="ckptlaunch-rehearsal-", ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        request = {"plan": plan.to_dict(), "planned": planned, "steps": steps}
        (folder / "request.json").write_text(json.dumps(request), encoding="utf-8")
        (folder / "progress").touch()
        with (folder / "output").open("wb") as output:
            child = psutil.Popen(
                [sys.executable, "-m", "ckptlaunch.rehearsal.child", scratch, *words],
                env=_environment(plan, planned) | {"TMPDIR": scratch},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        exceeded = _watch(child, folder / "progress", limits, say)
        printed = (folder / "output").read_text(encoding="utf-8", errors="replace")
        result = folder / "result.json"
        found = json.loads(result.read_text(encoding="utf-8")) if result.exists() and not exceeded else {}
    last_lines = "\n".join(printed.splitlines()[-_OUTPUT_LINES:])
    if exceeded:
        found = {"failure": "limit", "detail": exceeded}
    elif not found and child.returncode in (-signal.SIGSEGV, -signal.SIGBUS):
        frames = [
            line for line in printed.rpartition("Current thread")[2].splitlines() if line.startswith("  File")
        ]
        detail = "\n".join(["Native code read a tensor's memory (most recent call first):", *frames[:6]])
        found = {"failure": "weightless", "detail": detail}
    elif not found or found.get("failure") == "exit":
        found |= {
            "failure": "exit",
            "detail": f"{last_lines}\n(exit: {found.get('detail', child.returncode)})",
        }
    return Rehearsed(
        **found
        | {"detail": hide(found.get("detail", ""), run_secrets(words, {**os.environ, **plan.job.env}))}
    )


def _environment(plan: Plan, planned: bool) -> dict[str, str]:
    """What `accelerate launch` would give rank 0."""
    job = plan.job
    variables = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    variables |= {**job.env, **_QUIET}
    if job.gpus > 1 or (planned and job.strategy != "single"):
        variables |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(job.gpus), "MASTER_ADDR": "127.0.0.1"}
        variables |= {"LOCAL_WORLD_SIZE": str(job.gpus // job.nodes)}
    if planned:
        variables["ACCELERATE_MIXED_PRECISION"] = job.mixed_precision
    if planned and job.backend == "fsdp":
        for key, value in yaml.safe_load(render_files(plan)["accelerate.yaml"])["fsdp_config"].items():
            name = key.upper().replace("LAYER_CLS", "CLS")
            variables[name] = str(value).lower() if isinstance(value, bool) else str(value)
        # There are no weights to broadcast.
        variables |= dict.fromkeys(("FSDP_CPU_RAM_EFFICIENT_LOADING", "FSDP_SYNC_MODULE_STATES"), "false")
        variables["ACCELERATE_USE_FSDP"] = "true"
    return variables


def _watch(child: psutil.Popen, progress: Path, limits: Limits, say: Callable[[str], None]) -> str | None:
    """Passes progress on until the child ends, and leaves nothing running. Returns the limit that it broke."""
    deadline = time.monotonic() + limits.seconds
    try:
        with progress.open(encoding="utf-8") as lines, _signals_as_exits():
            while True:
                running = child.poll() is None
                for line in lines.readlines():
                    say(line.strip())
                if not running:
                    return None
                if _memory_of(child) > limits.memory:
                    return (
                        f"The rehearsal went over its memory cap of {gib(limits.memory)}. Load less data, or "
                        f"raise the cap: {MEMORY_VARIABLE}=16GiB, or `rehearse --memory-limit`."
                    )
                if time.monotonic() > deadline:
                    return (
                        f"The rehearsal went over its time limit of {limits.seconds:g} s. Prepare less data, or "
                        f"raise the limit: {TIME_VARIABLE}=3600, or `rehearse --time-limit`."
                    )
                time.sleep(0.1)
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def _signals_as_exits() -> contextlib.AbstractContextManager[None]:
    """The child has a session of its own, so only our clean-up can end it."""
    return handling_signals((signal.SIGTERM, signal.SIGHUP), lambda number: sys.exit(128 + number))


def _memory_of(child: psutil.Process) -> int:
    """Without mapped files, such as Arrow tables, and without what forked workers share."""
    total = 0
    with contextlib.suppress(psutil.Error):
        own = child.memory_info()
        total = own.rss - getattr(own, "shared", 0)
        for worker in child.children(recursive=True):
            total += worker.memory_full_info().uss
    return total
