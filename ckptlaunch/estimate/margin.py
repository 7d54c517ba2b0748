"""From the tensors that torch counts to the memory that a run needs. docs/memory.md has the evidence."""

from ckptlaunch.common.units import GIB, MIB
from ckptlaunch.estimate.workload import Workload
from ckptlaunch.hardware.gpus import Gpu
from ckptlaunch.hardware.machine import Machine
from ckptlaunch.spec.widths import HALF, SINGLE

ALLOCATOR_SLACK = 0.10  # blocks that the caching allocator holds and cannot reuse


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
    return 1 << (size - 1).bit_length()


def process_memory(gpu: Gpu) -> int:
    """An allowance for one rank's Python, libraries and data loader in host memory."""
    return GIB if gpu.is_cpu else 2 * GIB
