"""Run a script without weights in a child process, within a memory cap and a time limit."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import psutil
import yaml

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.secrets import hide
from ckptlaunch.hardware.machine import Machine
from ckptlaunch.job.strategies import Backend
from ckptlaunch.libraries.versions import require
from ckptlaunch.models.traced_shape import KERNEL_PACKAGES
from ckptlaunch.planning.plan import Plan, job_as_stored
from ckptlaunch.rehearsal.containment.downloads import hub_cache, keep_downloads
from ckptlaunch.rehearsal.containment.scratch import new_scratch
from ckptlaunch.rehearsal.limits import Limits, Watch
from ckptlaunch.rehearsal.supervision import Ending, supervise
from ckptlaunch.render.plan_files import render_files
from ckptlaunch.spec import Spec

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
    "MLFLOW_TRACKING_URI": "mlruns",  # a local folder, which is thrown away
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


Trace = Mapping[str, Any]  # what the child's ledger sums up


@dataclass(frozen=True)
class Rehearsed:
    stated: dict[str, Any] | None = None  # the job keys that the script sets; None if it never trained
    ran: dict[str, Any] = field(default_factory=dict)  # those in force in the trace
    in_force: dict[str, Any] = field(default_factory=dict)  # those that the rank found to differ
    config: dict[str, Any] | None = None
    notes: Sequence[str] = ()
    unknown: Sequence[str] = ()  # what is not understood in the script's real objects
    longest_sample: int = 0  # that the model got or will get, before any stretching
    read_all_lengths: bool = True
    trace: Trace | None = None
    kernel_packages: Sequence[str] = ()  # whose kernels had stand-ins in it
    containment: str | None = None  # None if the child never said
    failure: str | None = None  # script, exit, empty, weightless, refused, unprotected, library or limit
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
            "empty": "The script's batches hold no tokens. transformers makes an empty tokenizer when it cannot "
            "fetch a model's files, so check the network and `hf auth login`, and then the data.",
            "weightless": "This code cannot run on fake tensors, which have no values. It may be "
            "fine in a real run:\n\n",
            "refused": "The script was denied access to a file. The rehearsal's containment may be the cause, "
            "so a real run may be fine:\n\n",
            "unprotected": "This machine allows neither namespaces nor Landlock, so the script could change "
            "your files, and `plan` does not run it. `ckptlaunch rehearse` does.",
        }
        return heading.get(self.failure, "") + self.detail.rstrip()


def rehearse_plan(
    plan: Plan, words: Sequence[str], *, steps: int, kernel_packages: Sequence[str], limits: Limits, say: Say
) -> Rehearsed:
    """Runs a script as rank 0 of a plan."""
    variables = _rank_variables(plan.spec.machine) if not plan.spec.layout.strategy.one_process else {}
    variables |= _plan_variables(plan)
    request = {"plan": plan.to_dict(), "steps": steps, "kernel_packages": kernel_packages}
    return _rehearse(plan.spec, request, words, variables, limits, say)


def rehearse_unplanned(
    spec: Spec, words: Sequence[str], *, steps: int, limits: Limits, say: Say
) -> Rehearsed:
    """Runs a script with its own settings, as rank 0 of a job's GPUs. With no `steps` it is only read."""
    is_a_rank = spec.machine.gpus > 1 or not spec.training.uses_accelerate
    variables = _rank_variables(spec.machine) if is_a_rank else {}
    # The kernels' fallbacks loop over the sequence, which would make this slow and show nothing more.
    request = {"job": job_as_stored(spec), "steps": steps, "kernel_packages": list(KERNEL_PACKAGES)}
    return _rehearse(spec, request, words, variables, limits, say)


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
        if spec.training.uses_trl:
            require("trl", "A rehearsal")
    except InputError as error:
        return Rehearsed(failure="library", detail=str(error))
    environment = {**_inherited(), **spec.overrides.env, **_QUIET, **variables}
    request = {**request, "most_memory": limits.memory, "may_be_unprotected": limits.may_be_unprotected}
    with new_scratch() as scratch, contextlib.ExitStack() as files:
        scratch.request.write_text(json.dumps(request), encoding="utf-8")
        progress = files.enter_context(scratch.progress.open("w+", encoding="utf-8"))
        result = files.enter_context(scratch.result.open("w+", encoding="utf-8"))
        child = psutil.Popen(
            [sys.executable, "-m", "ckptlaunch.rehearsal.child", str(scratch.path), *words],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        ending = supervise(child, progress, Watch(limits, scratch.path), say)
        found = _findings(result.readline(), ending, child.returncode)
        keep_downloads(scratch, hub_cache(environment))
    found["detail"] = hide(found.get("detail", ""))
    return Rehearsed(**found)


def _findings(result: str, ending: Ending, exit_code: int) -> dict[str, Any]:
    """The child's result, or what its ending says in place of one."""
    if ending.broken_limit:
        return {"failure": "limit", "detail": ending.broken_limit}
    found: dict[str, Any] = json.loads(result) if result.endswith("\n") else {}
    if not found and exit_code in (-signal.SIGSEGV, -signal.SIGBUS):
        stack = ending.last_output.rpartition("Current thread")[2].splitlines()
        frames = [line for line in stack if line.startswith("  File")]
        detail = "\n".join(["Native code read a tensor's memory (most recent call first):", *frames[:6]])
        return {"failure": "weightless", "detail": detail}
    if not found or found.get("failure") == "exit":
        last_lines = "\n".join(ending.last_output.splitlines()[-_OUTPUT_LINES:])
        return found | {
            "failure": "exit",
            "detail": f"{last_lines}\n(exit: {found.get('detail', exit_code)})",
        }
    return found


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
        config = yaml.safe_load(render_files(plan)["accelerate.yaml"])
        parallelism = config.get("parallelism_config") or {}
        if parallelism:
            variables["ACCELERATE_USE_PARALLELISM_CONFIG"] = "true"
        for key, value in (config["fsdp_config"] | parallelism).items():
            name = key.upper().replace("LAYER_CLS", "CLS")
            variables[name] = str(value).lower() if isinstance(value, bool) else str(value)
        # There are no weights to broadcast.
        variables |= dict.fromkeys(("FSDP_CPU_RAM_EFFICIENT_LOADING", "FSDP_SYNC_MODULE_STATES"), "false")
        variables["ACCELERATE_USE_FSDP"] = "true"
    return variables
