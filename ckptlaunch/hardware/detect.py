"""What this machine has, found without importing torch."""

import os
import re
import shutil
import sys
from collections.abc import Mapping
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from ckptlaunch.common.units import MIB
from ckptlaunch.hardware.gpus import lookup

_QUERY = "--query-gpu=index,uuid,name,memory.total,memory.free,compute_cap"
# For what nvidia-smi cannot size (ROCm, MIG slices, unified memory), torch is asked in a child process.
_TORCH_QUERY = """
import torch
for i in range(torch.cuda.device_count()):
    free, total = torch.cuda.mem_get_info(i)
    print(i, i, torch.cuda.get_device_name(i), total >> 20, free >> 20, torch.cuda.get_device_capability(i)[0], sep=",")
"""
# nvidia-smi's total includes what the driver keeps for itself: up to 3% on the cards in the table.
_USABLE_SHARE = 0.97
_LEAST_SHARE_OF_THE_SAME_CARD = 0.9  # with less, the table's card is a smaller one of the same name
_AMPERE = 8  # the compute capability that brought bf16
_ROCM_DEVICE = Path("/dev/kfd")
_QUERY_SECONDS = 60


class Device(NamedTuple):
    number: str
    uuid: str
    name: str
    total: int  # bytes, like the next
    free: int
    capability: float

    @property
    def gpu_type(self) -> str:
        gpu = lookup(self.name)
        return gpu.name if gpu else self.name.lower()

    @property
    def has_bf16(self) -> bool:
        return self.capability >= _AMPERE

    @property
    def usable(self) -> int:
        """The memory that torch would report."""
        gpu = lookup(self.name)
        if gpu and _LEAST_SHARE_OF_THE_SAME_CARD * self.total <= gpu.memory <= self.total:
            return gpu.memory
        return int(self.total * _USABLE_SHARE)


def visible_devices(variables: Mapping[str, str] = os.environ) -> list[Device]:
    """The GPUs that a process started now would see, in its order."""
    if not shutil.which("nvidia-smi"):
        return _devices(output_of([sys.executable, "-c", _TORCH_QUERY])) if _ROCM_DEVICE.exists() else []
    selection = variables.get("CUDA_VISIBLE_DEVICES")
    listing = output_of(["nvidia-smi", _QUERY, "--format=csv,noheader,nounits"])
    if "MIG-" in (selection or "") or "[N/A]" in listing:
        selected = [] if selection is None else [f"CUDA_VISIBLE_DEVICES={selection}"]
        return _devices(output_of(["env", *selected, sys.executable, "-c", _TORCH_QUERY]))
    devices = _devices(listing)
    return devices if selection is None else _selected(devices, selection)


def _selected(devices: list[Device], selection: str) -> list[Device]:
    """The devices that a value of CUDA_VISIBLE_DEVICES names, each by its number or the start of its UUID."""

    def is_named(device: Device, name: str) -> bool:
        return name == device.number or (name.startswith("GPU-") and device.uuid.startswith(name))

    visible: list[Device] = []
    for name in selection.split(","):
        device = next((device for device in devices if is_named(device, name.strip())), None)
        if device is None or device in visible:
            break  # CUDA ignores everything from the first invalid entry on
        visible.append(device)
    return visible


def output_of(command: list[str]) -> str:
    """What a command prints. Nothing, if the program is missing or fails."""
    import subprocess

    try:
        return subprocess.run(
            command, capture_output=True, text=True, timeout=_QUERY_SECONDS, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def _devices(listing: str) -> list[Device]:
    devices = []
    for line in listing.splitlines():
        try:
            index, uuid, name, total, free, capability = (cell.strip() for cell in line.split(","))
            device = Device(
                number=index,
                uuid=uuid,
                name=name,
                total=int(total) * MIB,
                free=int(free) * MIB,
                capability=float(capability),
            )
        except ValueError:
            continue  # a warning line
        devices.append(device)
    return devices


def pairs_without_peer_access(devices: list[Device]) -> list[tuple[str, str]]:
    """The GPUs, by number, that the driver says cannot read each other's memory."""
    matrix = [line.split() for line in output_of(["nvidia-smi", "topo", "-p2p", "r"]).splitlines()]
    # A GPU's row holds its name and then a status for each GPU, with an X for itself.
    rows = [cells for cells in matrix if "X" in cells[1:]]
    numbers = [cells[0].removeprefix("GPU") for cells in rows]
    used = {device.number for device in devices}
    pairs = []
    for row, column in combinations(range(len(rows)), 2):
        statuses = rows[row][1:]
        pair = (numbers[row], numbers[column])
        if used.issuperset(pair) and column < len(statuses) and statuses[column] != "OK":
            pairs.append(pair)
    return pairs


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
