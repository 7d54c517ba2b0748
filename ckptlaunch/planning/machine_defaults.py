"""Fill in the hardware that a job leaves out, from this machine or from the GPU table."""

import math
from collections.abc import Callable

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.units import GIB, gib
from ckptlaunch.hardware import detect
from ckptlaunch.hardware.gpu_names import find_gpu, may_mean
from ckptlaunch.hardware.gpus import CPU, Gpu
from ckptlaunch.hardware.measurements import (
    MEASURED_KEYS,
    UnusableMeasurementError,
    card_name,
    job_values,
    stored_measurements,
)
from ckptlaunch.hardware.visible_gpus import DetectionError, Device, unlisted_gpus
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.strategies import strategy_named
from ckptlaunch.planning.draft import Draft

ASSUMED_GPU = "a100-80gb"
GPUS_PER_NODE = 8
_CLUSTER_CPU_RANK_GIB = 16

FindDevices = Callable[[], list[Device]]


def fill_machine(
    draft: Draft, find_devices: FindDevices, *, for_cluster: bool, without_gpus: str, is_replay: bool
) -> Gpu:
    """Fills in the hardware keys. `without_gpus` is the GPU type to assume if the job and this machine have none.

    `is_replay` says that they are a stored plan's, which later measurements must not change.
    """
    devices = []
    why_assumed = "this machine has no GPU"
    try:
        if not for_cluster:
            devices = _take_this_machine(draft, find_devices)
    except DetectionError as error:
        if draft["gpu_type"] is None and without_gpus == CPU.name:
            raise unlisted_gpus(error) from None
        why_assumed = str(error)
        _take_allocation(draft, has_devices=False)
    if draft["gpu_type"] is None:
        draft.default("gpu_type", without_gpus)
        draft.notes.append(
            f"gpu_type: {without_gpus} is assumed, as {why_assumed}. --gpu-type names another."
        )
    gpu = find_gpu(draft["gpu_type"], draft["gpu_memory"])
    if devices and gpu.has_bf16 and not _smallest(devices, draft).has_bf16:  # an old card outside the table
        gpu = gpu._replace(generation="turing")
    draft.set("gpu_type", gpu.name, draft.origins["gpu_type"])
    _fill_counts(draft, gpu, len(devices))
    _fill_memory(draft, gpu, len(devices), for_cluster)
    runs_here = draft["nodes"] == 1 and draft["gpus"] <= len(devices)
    if runs_here and not is_replay:
        _take_measurements(draft, devices[: draft["gpus"]])
    for link in ("gpu_link", "node_link", "host_link"):
        draft.default(link, getattr(gpu, link))
    return gpu


def _take_this_machine(draft: Draft, find_devices: FindDevices) -> list[Device]:
    """Fills in what this machine shows, and returns its GPUs. There are none if the job is for another machine."""
    named = find_gpu(draft["gpu_type"], draft["gpu_memory"]) if draft["gpu_type"] else None
    devices = [] if named and named.is_cpu else find_devices()
    if named and any(device.gpu_type != named.name for device in devices):
        if not _names_these_cards_loosely(draft, devices):
            if draft["gpus"] is None:
                here = f"{len(devices)} × {devices[0].gpu_type}"
                draft.notes.append(
                    f"gpus: not taken from this machine, which has {here}. --gpus gives a count."
                )
            return []
        draft.notes.append(
            f"gpu_type: {draft['gpu_type']} is taken to mean this machine's {devices[0].gpu_type}."
        )
        draft.set("gpu_type", devices[0].gpu_type, draft.origins["gpu_type"])
    _take_allocation(draft, has_devices=bool(devices))
    if devices:
        smallest = _smallest(devices, draft)
        draft.default("gpu_type", smallest.gpu_type, Origin.MACHINE)
        draft.default("gpu_memory", smallest.usable, Origin.MACHINE)
        draft.default(
            "gpus", 1 if _is_one_process(draft) else len(devices) * (draft["nodes"] or 1), Origin.MACHINE
        )
    return devices


def _take_measurements(draft: Draft, devices: list[Device]) -> None:
    """Fills in what `ckptlaunch selftest` has measured of the cards that the job would use."""
    try:
        cards = stored_measurements(devices)
    except UnusableMeasurementError as error:
        draft.notes.append(
            f"This machine's measured figures are not used, as {error}. `ckptlaunch selftest` measures them again."
        )
        return
    if not cards:
        return
    measured = job_values(cards, [card_name(device) for device in devices])
    taken = [key for key in MEASURED_KEYS if key in measured and draft[key] is None]
    for key in taken:
        draft.set(key, measured[key], Origin.MACHINE)
    if taken:
        figures = ", ".join(f"{key} {_with_unit(key, measured[key])}" for key in taken)
        day = min(card.day for card in cards)
        draft.notes.append(f"Measured on this machine by `ckptlaunch selftest` on {day}: {figures}.")


def _with_unit(key: str, value: float) -> str:
    if key == "gpu_context":
        return f"{gib(value)} (which can only raise the margin)"
    return f"{value:g} GB/s" if key.endswith("_link") else f"{value:g}"


def _names_these_cards_loosely(draft: Draft, devices: list[Device]) -> bool:
    """Whether the job is for this machine, and has left the size or the bus out of its cards' name."""
    gpu = devices[0].in_table
    are_alike = all(device.in_table is gpu for device in devices)
    are_enough = (draft["gpus"] or 0) <= len(devices) * (draft["nodes"] or 1)
    is_stored = draft.origins["gpu_type"].yields_to_script  # with figures that were worked out for that card
    return gpu is not None and are_alike and are_enough and not is_stored and may_mean(draft["gpu_type"], gpu)


def _is_one_process(draft: Draft) -> bool:
    return draft["strategy"] is not None and strategy_named(draft["strategy"]).one_process


def _smallest(devices: list[Device], draft: Draft) -> Device:
    """The card with the least memory among those that the job would use."""
    return min(devices[: draft["gpus"]], key=lambda device: device.total)


def _take_allocation(draft: Draft, has_devices: bool) -> None:
    """Takes the nodes and GPUs that SLURM or Kubernetes has given this job, where its own counts allow."""
    if _is_one_process(draft):
        return
    given = detect.allocation()
    if given.nodes and (draft["gpus"] or 0) % given.nodes == 0:
        draft.default("nodes", given.nodes, Origin.MACHINE)
    if given.gpus_a_node and not has_devices:
        draft.default("gpus", given.gpus_a_node * (draft["nodes"] or 1), Origin.MACHINE)


def _fill_counts(draft: Draft, gpu: Gpu, devices_here: int) -> None:
    nodes = draft["nodes"] or 1
    has_whole_nodes = nodes > 1 and not gpu.is_cpu
    draft.default("gpus", GPUS_PER_NODE * nodes if has_whole_nodes else nodes)
    gpus = draft["gpus"]
    fewest_nodes = 1 if gpu.is_cpu or gpus <= devices_here else math.ceil(gpus / GPUS_PER_NODE)
    draft.default("nodes", next(count for count in range(fewest_nodes, gpus + 1) if gpus % count == 0))
    if gpus % draft["nodes"]:
        raise InputError(
            f"gpus counts all nodes, so {gpus} must be a multiple of nodes ({draft['nodes']}). Change one."
        )


def _fill_memory(draft: Draft, gpu: Gpu, devices_here: int, for_cluster: bool) -> None:
    ranks_per_node = draft["gpus"] // draft["nodes"]
    if for_cluster and gpu.is_cpu and draft["host_memory"] is None and draft["gpu_memory"] is None:
        draft.default("gpu_memory", _CLUSTER_CPU_RANK_GIB * GIB)
        draft.notes.append(
            f"A CPU rank is taken to have {_CLUSTER_CPU_RANK_GIB} GiB. --host-memory gives a node's."
        )
    runs_here = (gpu.is_cpu and not for_cluster) or ranks_per_node <= devices_here
    if runs_here:
        draft.default("host_memory", detect.host_memory(), Origin.MACHINE)
    elif gpu.shares_host_memory:
        draft.default("host_memory", ranks_per_node * (draft["gpu_memory"] or gpu.memory))
    share_of_the_host = (draft["host_memory"] or 0) // ranks_per_node
    draft.default("gpu_memory", share_of_the_host if gpu.is_cpu else gpu.memory)
