"""From the tensors that torch counts to the memory that a run needs. docs/memory.md has the evidence."""

from ckptlaunch.common.units import GIB, MIB
from ckptlaunch.estimate.workload import Workload
from ckptlaunch.hardware.gpus import Gpu
from ckptlaunch.hardware.machine import Machine
from ckptlaunch.spec.widths import HALF, SINGLE

ALLOCATOR_SLACK = 0.10  # blocks that the caching allocator holds and cannot reuse
HOST_SLACK = 0.05  # page tables, and freed blocks that malloc has not given back

GPU_RANK_PROCESS = 2 * GIB  # CUDA and NCCL load their kernels, and pin buffers of their own
_GPU_LAUNCHER = GIB
_CPU_RANK_PROCESS = GIB // 2
_CPU_LAUNCHER = GIB // 4
_LEAST_USUAL_HOST_PER_GPU = 64 * GIB
_USUAL_HOST_PER_GPU_BYTE = 1.5


def required(allocated: int, machine: Machine) -> int:
    """The memory that a card must have for torch to allocate this much."""
    return int(allocated * (1 + ALLOCATOR_SLACK)) + context(machine)


def less_headroom(capacity: int, headroom: float) -> int:
    """The most that a job may require of a card or a host, and still leave this share of it free."""
    return int(capacity * (1 - headroom))


def context(machine: Machine) -> int:
    """The CUDA context and NCCL's buffers.

    A measurement can only raise it: a real run loads more kernels, and opens more groups, than a short test.
    """
    if machine.on_cpu:
        return 0
    return max(_usual_context(machine), machine.gpu_context or 0)


def _usual_context(machine: Machine) -> int:
    """The most that nvidia-smi showed above torch's reserved memory in the published runs."""
    if machine.gpu.generation == "turing" and machine.gpus == 1:
        return int(0.2 * GIB)
    return int(1.2 * GIB)


def blas_workspace(gpu: Gpu) -> int:
    """cuBLAS's workspaces. torch gives it one for the forward thread and one for the backward thread."""
    if gpu.is_cpu:
        return 0
    if gpu.generation in ("hopper", "blackwell", "cdna3", "cdna4"):
        return 2 * 32 * MIB
    return 2 * (8 * MIB + 128 * 1024)


def output_upcast(workload: Workload) -> int:
    """What the logits that a loop keeps grow by under accelerate, which makes them fp32.

    A loop that uses torch's own autocast leaves them in 16 bits. A job does not say which it is, so this is
    required but is no part of the peak.
    """
    if workload.keep_logits and workload.recipe.widths.autocast and workload.loss == "cross_entropy":
        return workload.tokens * workload.recipe.shape.vocab * (SINGLE - HALF)
    return 0


def pinned_size(size: int) -> int:
    """The host memory that a pinned allocation takes: torch rounds it up to a power of two."""
    return 1 << (size - 1).bit_length() if size else 0


def required_on_host(tensors: int, machine: Machine) -> int:
    """The memory that a node must have for its ranks to hold this much in it."""
    return int(tensors * (1 + HOST_SLACK)) + processes(machine)


def processes(machine: Machine) -> int:
    """An allowance for the Python, libraries and data loader of a node's ranks, and of their launcher."""
    if machine.on_cpu:
        return machine.gpus_per_node * _CPU_RANK_PROCESS + _CPU_LAUNCHER
    return machine.gpus_per_node * GPU_RANK_PROCESS + _GPU_LAUNCHER


def usual_host_memory(machine: Machine) -> int:
    """What a node with these cards is assumed to have, where its size is not known."""
    per_gpu = max(int(machine.gpu_memory * _USUAL_HOST_PER_GPU_BYTE), _LEAST_USUAL_HOST_PER_GPU)
    return machine.gpus_per_node * per_gpu
