"""The host memory of one node, by phase: what the strategy keeps there, and the processes themselves."""

from collections.abc import Mapping

from ckptlaunch.estimate import margin
from ckptlaunch.estimate.holdings import Holdings


def host_tensors(rank: Holdings) -> dict[str, int]:
    """The tensors that are in host memory and not on a card."""
    host = rank.footprint.host
    machine = rank.spec.machine
    checkpoint = rank.workload.hidden_bytes
    checkpoints = machine.gpus_per_node * rank.offloaded * rank.settings.pinned(checkpoint)
    frozen_load = sum(frozen.footprint.host_load for frozen in rank.frozen)
    frozen_resident = sum(frozen.footprint.host_resident for frozen in rank.frozen)
    # torch keeps a pinned buffer for reuse, so the checkpoints' are still there between steps.
    resident = host.resident + frozen_resident + checkpoints
    return {
        "load": host.load + frozen_load,
        "training": resident + host.step,
        "save": resident + host.save,
        "resume": host.resume + frozen_resident,
    }


def host_phases(rank: Holdings, gpu_phases: Mapping[str, int], required: int) -> dict[str, int]:
    """What a node needs in each phase, with the margin. `required` is what one GPU needs."""
    machine = rank.spec.machine
    phases = {name: margin.required_on_host(size, machine) for name, size in host_tensors(rank).items()}
    if not (machine.on_cpu or machine.gpu.shares_host_memory):
        return phases
    # The ranks' own tensors are in host memory too. A card's allocator keeps all that it has ever needed.
    between_steps = margin.required(gpu_phases["save"], machine) if machine.on_cpu else required
    own_tensors = {
        "load": margin.required(gpu_phases["load"], machine),
        "training": required,
        "save": between_steps,
        "resume": between_steps,
    }
    return {name: size + machine.gpus_per_node * own_tensors[name] for name, size in phases.items()}
