"""From the tensors that torch counts to the memory that a run needs. docs/memory.md has the evidence."""

from ckptlaunch.common.units import GIB, MIB
from ckptlaunch.estimate.workload import Workload
from ckptlaunch.hardware.gpus import Gpu
from ckptlaunch.hardware.machine import Machine

ALLOCATOR_SLACK = 0.10  # blocks that the caching allocator holds and cannot reuse


def context(machine: Machine) -> int:
    """The CUDA context and NCCL's buffers: the most that nvidia-smi showed above torch's reserved memory."""
    if machine.gpu.name == "cpu":
        return 0
    return int((0.2 if machine.gpu.generation == "turing" and machine.gpus == 1 else 1.2) * GIB)


def required(allocated: int, machine: Machine) -> int:
    return int(allocated * (1 + ALLOCATOR_SLACK)) + context(machine)


def blas_workspace(gpu: Gpu) -> int:
    """torch gives cuBLAS one workspace for the forward thread and one for the backward thread."""
    if gpu.name == "cpu":
        return 0
    return 2 * (32 * MIB if gpu.generation in ("hopper", "blackwell", "cdna3") else 8 * MIB + 128 * 1024)


def output_upcast(workload: Workload) -> int:
    """accelerate makes the logits that a loop keeps fp32, where torch's own autocast leaves 16 bits."""
    keeps = workload.keep_logits and workload.recipe.widths.autocast and workload.loss == "plain"
    return 2 * workload.tokens * workload.recipe.shape.vocab * keeps


def pinned_size(size: int) -> int:
    """torch rounds each pinned allocation up to a power of two."""
    return 1 << (size - 1).bit_length()


def process_memory(gpu: Gpu) -> int:
    """An allowance for one rank's Python, libraries and data loader in host memory."""
    return GIB if gpu.name == "cpu" else 2 * GIB
