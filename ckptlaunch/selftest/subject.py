"""The machine under test: its cards or CPU ranks, and its libraries."""

from dataclasses import dataclass
from typing import Any

import psutil

from ckptlaunch.common.errors import InputError
from ckptlaunch.estimate.margin import GPU_RANK_PROCESS
from ckptlaunch.hardware import detect
from ckptlaunch.hardware.gpus import CPU
from ckptlaunch.hardware.visible_gpus import (
    DetectionError,
    Device,
    can_be_shared,
    unlisted_gpus,
    visible_devices,
)
from ckptlaunch.job.choices import Precision
from ckptlaunch.libraries.versions import require

_USUAL_CPU_RANKS = 2
_MOST_AT_ONCE = 4
_ROOM_FOR_A_RANK = GPU_RANK_PROCESS  # on a card or on the host; nearly all of it is the libraries


@dataclass(frozen=True)
class Subject:
    devices: list[Device]  # none for CPU ranks
    ranks: int

    @property
    def on_cpu(self) -> bool:
        return not self.devices

    @property
    def precision(self) -> Precision:
        if self.on_cpu:
            return "no"
        return "bf16" if all(device.has_bf16 for device in self.devices) else "fp16"

    @property
    def description(self) -> str:
        if self.on_cpu:
            return f"{self.ranks} × cpu in fp32"
        kinds = [device.gpu_type for device in self.devices]
        cards = " and ".join(f"{kinds.count(kind)} × {kind}" for kind in dict.fromkeys(kinds))
        return f"{cards} in {self.precision}"

    def job_keys(self, ranks: int) -> dict[str, Any]:
        """For a job on this node alone, whatever a scheduler has allocated, and with nothing from the network."""
        keys = {"gpus": ranks, "nodes": 1, "mixed_precision": self.precision, "kernels": "none"}
        return keys | {"gpu_type": CPU.name} if self.on_cpu else keys

    def launches_at_once(self) -> int:
        """A tiny launch is nearly all imports, so several can share the cards if the cores and memory allow."""
        if self.devices and not can_be_shared():
            return 1
        host = min(psutil.virtual_memory().available, detect.host_memory())
        limits = [
            _MOST_AT_ONCE,
            detect.cores() // self.ranks + 1,  # until its ranks start, a launch keeps only one core busy
            host // ((self.ranks + 1) * _ROOM_FOR_A_RANK),
            *(device.free // _ROOM_FOR_A_RANK for device in self.devices),
        ]
        return max(min(limits), 1)


def find_subject(gpus: int | None, on_cpu: bool) -> Subject:
    """Raises InputError if this machine cannot be tested as asked."""
    for library in ("torch", "accelerate", "transformers"):
        require(library, "selftest")
    try:
        devices = [] if on_cpu else visible_devices()
    except DetectionError as error:
        raise unlisted_gpus(error) from None
    if not devices:
        return Subject([], gpus or _USUAL_CPU_RANKS)
    if gpus and gpus > len(devices):
        raise InputError(
            f"--gpus is {gpus}, and this machine shows {len(devices)}. Lower it, or check CUDA_VISIBLE_DEVICES."
        )
    return Subject(devices[:gpus], gpus or len(devices))


def why_unusable(library: str, purpose: str) -> str | None:
    try:
        require(library, purpose)
    except InputError as error:
        return str(error)
    return None
