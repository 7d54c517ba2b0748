"""Run a script without weights in a child process, within a memory cap and a time limit."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import yaml

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.run_folder import run_secrets
from ckptlaunch.common.secrets import hide
from ckptlaunch.common.signals import handling_signals
from ckptlaunch.common.units import gib
from ckptlaunch.hardware.machine import Machine
from ckptlaunch.job import values
from ckptlaunch.job.strategies import Backend
from ckptlaunch.libraries.versions import require
from ckptlaunch.planning.plan import Plan, job_as_stored
from ckptlaunch.render.plan_files import render_files
from ckptlaunch.spec import Spec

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


Say = Callable[[str], None]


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


Trace = Mapping[str, Any]  # what the child's ledger sums up


@dataclass(frozen=True)
class Rehearsed:
    stated: dict[str, Any] | None = None  # the job keys that the script sets; None if it never trained
    ran: dict[str, Any] = field(default_factory=dict)  # those in force in the trace
    in_force: dict[str, Any] = field(
        default_factory=dict
    )  # those that the rank found to differ from the plan
    config: dict[str, Any] | None = None
    notes: Sequence[str] = ()
    unknown: Sequence[str] = ()  # what is not understood in the script's real objects
    longest_sample: int = 0  # that the model got or will get, before any stretching
    read_all_lengths: bool = True
    trace: Trace | None = None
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


def rehearse_plan(plan: Plan, words: Sequence[str], *, steps: int, limits: Limits, say: Say) -> Rehearsed:
    """Runs a script as rank 0 of a plan."""
    variables = _rank_variables(plan.spec.machine) if not plan.spec.layout.strategy.one_process else {}
    variables |= _plan_variables(plan)
    return _rehearse(plan.spec, {"plan": plan.to_dict(), "steps": steps}, words, variables, limits, say)


def rehearse_unplanned(
    spec: Spec, words: Sequence[str], *, steps: int, limits: Limits, say: Say
) -> Rehearsed:
    """Runs a script with its own settings, as rank 0 of a job's GPUs. With no `steps` it is only read."""
    is_a_rank = spec.machine.gpus > 1 or not spec.training.uses_accelerate
    variables = _rank_variables(spec.machine) if is_a_rank else {}
    return _rehearse(spec, {"job": job_as_stored(spec), "steps": steps}, words, variables, limits, say)


def _rehearse(
    spec: Spec,
    request: Mapping[str, Any],
    words: Sequence[str],
    variables: Mapping[str, str],
    limits: Limits,
    say: Say,
) -> Rehearsed:
    try:
        for library in ("torch", "accelerate", "transformers"):
            require(library, "A rehearsal")
    except InputError as error:
        return Rehearsed(failure="library", detail=str(error))
    with tempfile.TemporaryDirectory(prefix="ckptlaunch-rehearsal-", ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        (folder / "request.json").write_text(json.dumps(request), encoding="utf-8")
        (folder / "progress").touch()
        with (folder / "output").open("wb") as output:
            child = psutil.Popen(
                [sys.executable, "-m", "ckptlaunch.rehearsal.child", scratch, *words],
                env={**_inherited(), **spec.overrides.env, **_QUIET, **variables, "TMPDIR": scratch},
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
    secrets = run_secrets(words, {**os.environ, **spec.overrides.env})
    return Rehearsed(**found | {"detail": hide(found.get("detail", ""), secrets)})


def _inherited() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}


def _rank_variables(machine: Machine) -> dict[str, str]:
    """What torchrun would give rank 0."""
    return {
        "RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": str(machine.gpus),
        "LOCAL_WORLD_SIZE": str(machine.gpus_per_node),
        "MASTER_ADDR": "127.0.0.1",
    }


def _plan_variables(plan: Plan) -> dict[str, str]:
    """What `accelerate launch` would make of the plan's config."""
    variables = {"ACCELERATE_MIXED_PRECISION": str(plan.spec.training.mixed_precision)}
    if plan.spec.launched_backend is Backend.FSDP:
        for key, value in yaml.safe_load(render_files(plan)["accelerate.yaml"])["fsdp_config"].items():
            name = key.upper().replace("LAYER_CLS", "CLS")
            variables[name] = str(value).lower() if isinstance(value, bool) else str(value)
        # There are no weights to broadcast.
        variables |= dict.fromkeys(("FSDP_CPU_RAM_EFFICIENT_LOADING", "FSDP_SYNC_MODULE_STATES"), "false")
        variables["ACCELERATE_USE_FSDP"] = "true"
    return variables


def _watch(child: psutil.Popen, progress: Path, limits: Limits, say: Say) -> str | None:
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
