"""What this machine has, and what a scheduler has given this job."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from ckptlaunch.common.units import MIB

QUERY_SECONDS = 60


def output_of(command: list[str]) -> str:
    """What a command prints. Nothing, if the program is missing or fails."""
    import subprocess

    try:
        return subprocess.run(
            command, capture_output=True, text=True, timeout=QUERY_SECONDS, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


class Allocation(NamedTuple):
    """What a scheduler has given the job that this process is part of."""

    nodes: int | None
    gpus_a_node: int | None


def allocation() -> Allocation:
    nodes = _number("PET_NNODES", "SLURM_STEP_NUM_NODES", "SLURM_JOB_NUM_NODES")
    if nodes is None and is_kubernetes_replica():
        nodes = _number("WORLD_SIZE")
    gpus_a_node = _number("PET_NPROC_PER_NODE", "SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE")
    return Allocation(nodes=nodes, gpus_a_node=gpus_a_node)


def is_kubernetes_replica() -> bool:
    """Whether this is a pod of a PyTorchJob, whose RANK and WORLD_SIZE count pods.

    Under torchrun, which sets LOCAL_RANK too, they count ranks.
    """
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys() and "LOCAL_RANK" not in os.environ


def _number(*names: str) -> int | None:
    """The first of these variables that holds a count, as in `4` or `a100:4`."""
    found = (re.fullmatch(r"(?:[^,]*:)?([1-9]\d{0,8})", os.environ.get(name, "")) for name in names)
    return next((int(match[1]) for match in found if match), None)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def host_memory(root: Path = Path("/")) -> int:
    """This machine's RAM, or the limit of its container or job if that is lower."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = [
        _read(folder / name)
        for folder in memory_cgroups(root)
        for name in ("memory.max", "memory.limit_in_bytes")
    ]
    if mebibytes := _number("SLURM_MEM_PER_NODE"):
        physical = min(physical, mebibytes * MIB)
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def oom_kills(root: Path = Path("/")) -> int | None:
    """How many processes the kernel has killed for lack of memory, in the nearest cgroup that counts them."""
    files = [
        folder / name for folder in memory_cgroups(root) for name in ("memory.events", "memory.oom_control")
    ]
    found = (re.search(r"(?m)^oom_kill (\d+)", _read(path)) for path in (*files, root / "proc/vmstat"))
    return next((int(match[1]) for match in found if match), None)


def memory_cgroups(root: Path = Path("/")) -> list[Path]:
    """This process's memory cgroup and its parents, whose limits bind it too; version 2 or 1."""
    folders = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers == "" or "memory" in controllers.split(","):
            mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
            own = Path(group.lstrip("/"))
            folders += [mount / part for part in (own, *own.parents)]
    return folders


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
