"""The rates that a machine reaches, and the time that some work takes at them."""

from typing import NamedTuple

from ckptlaunch.estimate.profile import Work
from ckptlaunch.estimate.workload import Workload
from ckptlaunch.hardware.gpus import Gpu
from ckptlaunch.hardware.machine import Machine
from ckptlaunch.spec import Training


class Efficiency(NamedTuple):
    """The shares of a card's rated figures that training reaches. docs/speed.md says which were fitted."""

    matmul: float
    attention: float
    bandwidth: float
    tuned_attention: float | None = None  # of FlashAttention 3 and cuDNN, which are written for the card


EFFICIENCY = {
    "pascal": Efficiency(matmul=0.80, attention=0.25, bandwidth=0.75),
    "turing": Efficiency(matmul=0.55, attention=0.20, bandwidth=0.75),
    "volta": Efficiency(matmul=0.70, attention=0.25, bandwidth=0.75),
    "ampere": Efficiency(matmul=0.80, attention=0.55, bandwidth=0.70),
    "ada": Efficiency(matmul=0.95, attention=0.35, bandwidth=0.95),
    "hopper": Efficiency(matmul=0.73, attention=0.32, bandwidth=0.75, tuned_attention=0.56),
    "blackwell": Efficiency(matmul=0.55, attention=0.30, bandwidth=0.75),
    **dict.fromkeys(("cdna2", "cdna3", "cdna4"), Efficiency(matmul=0.45, attention=0.25, bandwidth=0.65)),
    "cpu": Efficiency(matmul=0.80, attention=0.55, bandwidth=0.75),
}
GROUPED_SHARE = 0.68  # of a dense product's rate, which the experts' grouped products reach
KERNEL_LAUNCH_SECONDS = 20e-6  # Python and the dispatcher, for each kernel
HOOK_SECONDS = 300e-6
COLLECTIVE_SECONDS = 10e-6  # for each step of a tree over the ranks
_MOVED_PER_WRITTEN = 2.5  # a kernel reads one or two tensors for each that it writes
GIGA = 1e9
_TERA = 1e12


def as_measured(machine: Machine) -> Gpu:
    """The card, rated so that its 16-bit products run at the machine's own rate, where that is known."""
    gpu = machine.gpu
    if machine.gpu_tflops is None:
        return gpu
    return gpu._replace(half_tflops=machine.gpu_tflops / EFFICIENCY[gpu.generation].matmul)


def efficiency_of(training: Training, workload: Workload, gpu: Gpu) -> Efficiency:
    """The card's, with `attention` that of the kernel which this job runs."""
    efficiency = EFFICIENCY[gpu.generation]
    uses_cudnn = workload.attention == "sdpa" and training.has("sdpa_prefers_cudnn")
    if efficiency.tuned_attention and (uses_cudnn or training.attention == "flash3"):
        return efficiency._replace(attention=efficiency.tuned_attention)
    return efficiency


def seconds_of(work: Work, gpu: Gpu, efficiency: Efficiency, hooks: float = 0) -> float:
    """The time that work takes: on the GPU, or in the Python that launches it, whichever is longer."""
    half_flops = work.half_flops + work.half_grouped_flops / GROUPED_SHARE
    products = _at_rated_speed(gpu, half_flops, work.single_flops) / efficiency.matmul
    memory = (work.bytes_written * _MOVED_PER_WRITTEN + work.weight_bytes_read) / memory_rate(gpu)
    on_gpu = products + attention_seconds(work, gpu, efficiency) + memory
    in_python = work.kernels * KERNEL_LAUNCH_SECONDS + hooks * HOOK_SECONDS
    return max(on_gpu, in_python)


def attention_seconds(work: Work, gpu: Gpu, efficiency: Efficiency) -> float:
    return _at_rated_speed(gpu, work.half_attention_flops, work.single_attention_flops) / efficiency.attention


def _at_rated_speed(gpu: Gpu, half_flops: float, single_flops: float) -> float:
    return (half_flops / gpu.half_tflops + single_flops / gpu.single_tflops) / _TERA


def memory_rate(gpu: Gpu) -> float:
    return gpu.memory_bandwidth * GIGA * EFFICIENCY[gpu.generation].bandwidth


def ring_seconds_per_byte(machine: Machine, ranks: int) -> float:
    """The time for one byte of a collective."""
    return (ranks - 1) / ranks / slowest_link(machine, ranks)


def slowest_link(machine: Machine, ranks: int) -> float:
    """In bytes a second, of a ring of neighbouring ranks."""
    is_within_a_node = ranks <= machine.gpus_per_node and machine.gpus_per_node % ranks == 0
    return (machine.gpu_link if is_within_a_node else min(machine.gpu_link, machine.node_link)) * GIGA
