"""This machine's GPUs, found without importing torch."""

import math
import os
import shutil
import sys
from collections.abc import Mapping
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.units import GIB, MIB
from ckptlaunch.hardware.detect import QUERY_SECONDS, output_of
from ckptlaunch.hardware.gpu_names import lookup
from ckptlaunch.hardware.gpus import Gpu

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
_NVIDIA_DEVICE = Path("/dev/nvidiactl")
_LONGEST_QUOTED = 200
_IDLE_PERCENT = 20  # a desktop keeps its card a little busy


class DetectionError(InputError):
    """This machine may have GPUs, but they cannot be listed. The message is a clause that says why."""


def unlisted_gpus(cause: DetectionError) -> InputError:
    """The error for a launch, which must not take a machine whose GPUs are out of order for one without any."""
    return InputError(
        f"Cannot list this machine's GPUs: {cause}. Repair the driver or install a torch that is built for it, "
        "or add --gpu-type cpu to run on CPU ranks."
    )


class Device(NamedTuple):
    number: str
    uuid: str
    name: str
    total: int  # bytes, like the next
    free: int
    capability: float

    @property
    def in_table(self) -> Gpu | None:
        """Some cards are sold in two sizes under one name."""
        return lookup(f"{self.name} {math.ceil(self.total / GIB)}GB") or lookup(self.name)

    @property
    def gpu_type(self) -> str:
        return self.in_table.name if self.in_table else self.name.lower()

    @property
    def has_bf16(self) -> bool:
        return self.capability >= _AMPERE

    @property
    def usable(self) -> int:
        """The memory that torch would report."""
        gpu = self.in_table
        if gpu and _LEAST_SHARE_OF_THE_SAME_CARD * self.total <= gpu.memory <= self.total:
            return gpu.memory
        return int(self.total * _USABLE_SHARE)


def visible_devices(variables: Mapping[str, str] = os.environ) -> list[Device]:
    """The GPUs that a process started now would see, in its order. Raises DetectionError if that is not known."""
    selection = variables.get("CUDA_VISIBLE_DEVICES")
    if selection in ("", "-1"):
        return []
    if not shutil.which("nvidia-smi"):
        if _NVIDIA_DEVICE.exists():
            return _from_torch(variables, because="this machine has NVIDIA's driver and no nvidia-smi")
        return _torchs_devices(variables) if _ROCM_DEVICE.exists() else []  # it may be a display's chip
    listing = _listing()
    devices = _devices(listing)
    if "MIG-" in (selection or ""):
        return _from_torch(variables, because="CUDA_VISIBLE_DEVICES names a MIG slice")
    if len(devices) < listing.count(", GPU-") or "Enabled" in _mig_modes():
        return _from_torch(
            variables,
            because="nvidia-smi cannot tell how much memory a process gets here, as with a MIG slice",
        )
    return devices if selection is None else _selected(devices, selection)


def _listing() -> str:
    import subprocess

    command = ["nvidia-smi", _QUERY, "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=QUERY_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise DetectionError(f"nvidia-smi gave no answer in {QUERY_SECONDS} s") from None
    except OSError as error:
        raise DetectionError(f"nvidia-smi cannot be run ({error.strerror})") from None
    if done.returncode:
        said = f"{done.stdout}\n{done.stderr}".strip().partition("\n")[0][:_LONGEST_QUOTED]
        raise DetectionError(f"nvidia-smi failed ({said or f'exit code {done.returncode}'})")
    return done.stdout


def _mig_modes() -> list[str]:
    """A card that is cut into slices is still listed whole."""
    return output_of(["nvidia-smi", "--query-gpu=mig.mode.current", "--format=csv,noheader"]).split()


def _from_torch(variables: Mapping[str, str], because: str) -> list[Device]:
    if devices := _torchs_devices(variables):
        return devices
    raise DetectionError(f"{because}, and torch finds no GPU")


def _torchs_devices(variables: Mapping[str, str]) -> list[Device]:
    selections = [f"{name}={value}" for name, value in variables.items() if name.endswith("_VISIBLE_DEVICES")]
    return _devices(output_of(["env", *selections, sys.executable, "-c", _TORCH_QUERY]))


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


def can_be_shared() -> bool:
    """Whether every card is known to let several processes use it at once."""
    modes = output_of(["nvidia-smi", "--query-gpu=compute_mode", "--format=csv,noheader"]).split()
    return set(modes) == {"Default"}


def busy_devices(devices: list[Device]) -> list[Device]:
    """Those on which another program is computing."""
    listing = output_of(["nvidia-smi", "--query-gpu=uuid,utilization.gpu", "--format=csv,noheader,nounits"])
    rows = (line.partition(", ") for line in listing.splitlines())
    busy = {uuid for uuid, _, percent in rows if percent.isdecimal() and int(percent) > _IDLE_PERCENT}
    return [device for device in devices if device.uuid in busy]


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
