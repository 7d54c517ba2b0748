"""Refuse a launch that this machine cannot carry out, before any model loads."""

import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.units import MIB, gib
from ckptlaunch.hardware import detect
from ckptlaunch.hardware.machine import Machine
from ckptlaunch.hardware.visible_gpus import (
    DetectionError,
    Device,
    pairs_without_peer_access,
    unlisted_gpus,
    visible_devices,
)
from ckptlaunch.launch.gpu_trials import plan_for_these_gpus
from ckptlaunch.launch.nodes import Node, port_is_taken
from ckptlaunch.launch.requirements import missing_compilers, missing_libraries
from ckptlaunch.libraries.optimizers import find_optimizer
from ckptlaunch.libraries.script import Script
from ckptlaunch.libraries.trainer_table import never_saves
from ckptlaunch.libraries.variables import allocator_variable
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.request import Request
from ckptlaunch.spec.widths import HALF, SINGLE

_IDLE_BYTES = 256 * MIB  # what a driver or a display holds on a card that is not in use
_SHARED_MEMORY_A_RANK = 256 * MIB


class Problem(NamedTuple):
    kind: Literal["error", "too small", "warning"]  # --ignore-fit makes a warning of "too small"
    message: str


def preflight(
    plan: Plan, request: Request, script: Script, node: Node, *, ignore_fit: bool, say: Callable[[str], None]
) -> tuple[Plan, list[str]]:
    """Returns the plan as this machine can carry it out, with the warnings. Raises InputError if it cannot."""
    warnings = check_machine(plan, script, node, ignore_fit)
    if plan.fits is False and not ignore_fit:
        return plan, warnings
    tried = plan_for_these_gpus(plan, request, node, say)
    if tried.spec != plan.spec:
        warnings = check_machine(tried, script, node, ignore_fit)
    return tried, warnings


def check_machine(plan: Plan, script: Script, node: Node, ignore_fit: bool = False) -> list[str]:
    """Checks that this machine can carry out the launch, and returns the warnings.

    Raises InputError, with every problem at once, if the launch would fail.
    """
    stored = plan.shape and plan.shape.quantization
    missing = (
        *missing_libraries(plan.spec, script, stored.method if stored else None),
        *missing_compilers(plan.spec, script),
    )
    problems = [
        *_gpus(plan),
        *_host_memory(plan),
        *_shared_memory(plan.spec.machine, script),
        *_disk(plan, script),
        *(Problem("error", text) for text in missing),
    ]
    if node.total > 1 and node.rank == 0 and port_is_taken(node.port):
        problems.append(Problem("error", f"Port {node.port} is in use. Give every node another --main-port."))
    fatal = ("error",) if ignore_fit else ("error", "too small")
    if errors := [problem.message for problem in problems if problem.kind in fatal]:
        raise InputError("\n".join(errors))
    return [problem.message for problem in problems]


def _gpus(plan: Plan) -> Iterator[Problem]:
    machine = plan.spec.machine
    if machine.on_cpu:
        return
    variables = {**os.environ, **plan.spec.overrides.env}
    try:
        devices = visible_devices(variables)
    except DetectionError as error:
        yield Problem("error", str(unlisted_gpus(error)))
        return
    needed = machine.gpus_per_node
    if not devices:
        yield Problem(
            "error",
            f"The job is for a {machine.gpu.name}, and this machine has no GPU. Add --gpu-type cpu to try it on CPU "
            "ranks, or --slurm to submit it.",
        )
        return
    if len(devices) < needed:
        yield Problem(
            "error",
            f"The job needs {needed} GPUs on each node, and {len(devices)} are visible. Lower --gpus, or "
            "check CUDA_VISIBLE_DEVICES.",
        )
        return
    used = devices[:needed]
    oldest = min(used, key=lambda device: device.capability)
    if plan.spec.training.mixed_precision == "bf16" and not oldest.has_bf16:
        yield Problem("error", f"A {oldest.name} has no bf16 hardware. Use --mixed-precision fp16.")
    if plan.memory and plan.fits:
        yield from _gpu_memory(machine, plan.memory.required_bytes, used, devices)
    if needed > 1:
        yield from _peer_access(machine, used, variables)
    yield from _allocator(variables)


def _allocator(variables: dict[str, str]) -> Iterator[Problem]:
    own = allocator_variable(variables)
    if own and "expandable_segments" not in variables[own]:
        yield Problem(
            "warning",
            f"Your {own} is kept. Add expandable_segments:True to it, and the plan can fill more of the card.",
        )


def _gpu_memory(
    machine: Machine, required: int, used: list[Device], devices: list[Device]
) -> Iterator[Problem]:
    def has_room(device: Device) -> bool:
        return min(device.usable, device.free + _IDLE_BYTES) >= required

    smallest = min(used, key=lambda device: device.usable)
    if smallest.usable < required:
        yield Problem(
            "too small",
            f"The plan is for a {machine.gpu.name} and needs {gib(required)}, but this {smallest.name} has "
            f"{gib(smallest.usable)}. Add --gpu-type {smallest.gpu_type} to plan for it.",
        )
    elif busy := [device for device in used if not has_room(device)]:
        fullest = min(busy, key=lambda device: device.free)
        others = [device.number for device in devices if has_room(device)][: len(used)]
        if len(others) == len(used):
            instead = f"set CUDA_VISIBLE_DEVICES={','.join(others)}"
        else:
            instead = f"plan for what is left with --gpu-memory {fullest.free // MIB}MiB"
        yield Problem(
            "too small",
            f"GPU {fullest.number} has {gib(fullest.free)} free, and the plan needs {gib(required)}. End the "
            f"programs that nvidia-smi shows on it, or {instead}.",
        )


def _peer_access(machine: Machine, used: list[Device], variables: dict[str, str]) -> Iterator[Problem]:
    if not machine.gpu.peer_to_peer:
        if variables.get("NCCL_P2P_DISABLE", "1") != "1":
            yield Problem(
                "warning",
                f"Your NCCL_P2P_DISABLE is kept, but a {machine.gpu.name} usually hangs unless it is 1.",
            )
        return
    if "NCCL_P2P_DISABLE" in variables:
        return
    if pairs := pairs_without_peer_access(used):
        yield Problem(
            "warning",
            f"GPUs {' and '.join(pairs[0])} have no peer-to-peer access, so steps may be slower than planned. "
            "If the first one hangs, set NCCL_P2P_DISABLE=1.",
        )


def _host_memory(plan: Plan) -> Iterator[Problem]:
    if not (plan.memory and plan.fits):
        return
    needed = plan.memory.host_bytes
    total = detect.host_memory()
    free = psutil.virtual_memory().available
    if needed > total:
        yield Problem(
            "too small",
            f"The plan needs {gib(needed)} of host memory, and this job may use {gib(total)}. Raise its limit, or "
            f"plan with --host-memory {total // MIB}MiB.",
        )
    elif needed > free:
        yield Problem(
            "warning",
            f"The plan needs {gib(needed)} of host memory, and other programs have left {gib(free)}. End them, or "
            "the kernel may kill a rank.",
        )


def _shared_memory(machine: Machine, script: Script) -> Iterator[Problem]:
    folder = Path("/dev/shm")
    ranks = machine.gpus_per_node
    uses_nccl = ranks > 1 and not machine.on_cpu
    has_workers = str(script.settings.get("dataloader_num_workers", 0)) != "0"
    if not (uses_nccl or has_workers) or not folder.is_dir():
        return
    free = shutil.disk_usage(folder).free
    if free < ranks * _SHARED_MEMORY_A_RANK:
        user = "NCCL" if uses_nccl else "the data loader"
        yield Problem(
            "warning",
            f"/dev/shm has {gib(free)} free, and {user} may need more. Start the "
            "container with --shm-size=8g, or mount a memory-backed volume there.",
        )


def checkpoint_bytes(plan: Plan, with_optimizer: bool) -> int:
    """The least that one save writes. A Trainer saves only the adapters of a model that has them."""
    spec = plan.spec
    strategy = spec.layout.strategy
    trained = plan.trainable_parameters or 0
    width = SINGLE if spec.master_weights else HALF
    if not with_optimizer:
        saves_its_half_copy = strategy.uses_deepspeed and spec.training.is_mixed
        if spec.layout.checkpoint_format == "sharded":  # the weights are gathered into a temporary file
            return 2 * trained * width
        return trained * (HALF if saves_its_half_copy else width)
    copies_of_weights = 2 if strategy.is_sharded else 1  # FSDP and DeepSpeed write their own format too
    optimizer = find_optimizer(spec.training.optimizer)
    moments = optimizer.moments * (optimizer.moment_bytes or width)
    return int(trained * (copies_of_weights * width + moments))


def _disk(plan: Plan, script: Script) -> Iterator[Problem]:
    settings = script.settings
    output_dir = settings.get("output_dir")
    folder = Path(str(output_dir or ".")).expanduser().absolute()
    nearest_existing = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    free = shutil.disk_usage(nearest_existing).free
    saving_is_off = never_saves(settings.get("save_strategy"))
    saves = not plan.spec.training.is_own_loop and not saving_is_off
    saves_only_the_model = str(settings.get("save_only_model")).lower() == "true"
    size = checkpoint_bytes(plan, with_optimizer=saves and not saves_only_the_model)
    limit = str(settings.get("save_total_limit"))
    kept = int(limit) + 1 if limit.isdecimal() else 2  # the oldest goes only after the newest is written
    if size > free:
        yield Problem(
            "too small" if output_dir else "warning",
            f"One save takes {gib(size)}, and {folder} has {gib(free)} free. Make room, or change the script's "
            "output_dir.",
        )
    elif saves and kept * size > free:
        yield Problem(
            "warning",
            f"{folder} has room for {free // size} checkpoint(s) of {gib(size)}, and the run will hold {kept} or more "
            "at once. Make room, or lower the script's save_total_limit.",
        )
