"""The time of one optimizer step: compute, collectives and offload traffic, less what overlaps."""

from typing import NamedTuple

from ckptlaunch.estimate.activations import activations_of
from ckptlaunch.estimate.profile import Work
from ckptlaunch.estimate.recipe import recipe_for
from ckptlaunch.estimate.second_model import second_model
from ckptlaunch.estimate.strategies import setup_for, traffic_of
from ckptlaunch.estimate.strategies.footprint import Setup
from ckptlaunch.estimate.weights import weights_of
from ckptlaunch.estimate.workload import Workload, workload_for
from ckptlaunch.hardware.gpus import Gpu
from ckptlaunch.hardware.machine import Machine
from ckptlaunch.job.strategies import unsharded_strategy
from ckptlaunch.models.resolve import Shapes
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.spec import Spec


class Efficiency(NamedTuple):
    """The shares of a card's rated figures that training reaches. docs/planning.md says which were fitted."""

    matmul: float
    attention: float
    bandwidth: float


EFFICIENCY = {
    "turing": Efficiency(0.55, 0.20, 0.75),
    "volta": Efficiency(0.70, 0.25, 0.75),
    "ampere": Efficiency(0.80, 0.55, 0.70),
    "ada": Efficiency(0.95, 0.35, 0.95),
    "hopper": Efficiency(0.65, 0.35, 0.75),
    "blackwell": Efficiency(0.60, 0.30, 0.75),
    "cdna3": Efficiency(0.45, 0.25, 0.65),
    "cpu": Efficiency(0.80, 0.55, 0.75),
}
KERNEL_LAUNCH_SECONDS = 20e-6  # Python and the dispatcher, for each kernel
HOOK_SECONDS = 300e-6
COLLECTIVE_SECONDS = 10e-6  # for each step of a tree over the ranks
OVERLAP = 0.8  # the share of compute that a transfer can hide behind
_MOVED_PER_WRITTEN = 2.5  # a kernel reads one or two tensors for each that it writes
_HOST_BYTES_A_SECOND = 60e9  # what a node's cores stream through the CPU optimizer
_BACKWARD_SHARE = 2 / 3


class Speed(NamedTuple):
    tokens_per_second_per_gpu: float
    step_seconds: float
    parts: dict[str, float]  # compute, optimizer, and the communication and offload that are not hidden


def _pass_seconds(work: Work, gpu: Gpu, hooks: float) -> float:
    efficiency, half, single = EFFICIENCY[gpu.generation], gpu.half_tflops * 1e12, gpu.single_tflops * 1e12
    products = (work.half_flops / half + work.single_flops / single) / efficiency.matmul
    attention = (
        work.half_attention_flops / half + work.single_attention_flops / single
    ) / efficiency.attention
    memory = work.bytes_written * _MOVED_PER_WRITTEN / (gpu.memory_bandwidth * 1e9 * efficiency.bandwidth)
    launches = work.kernels * KERNEL_LAUNCH_SECONDS + hooks * HOOK_SECONDS
    return max(products + attention + memory, launches)


def _optimizer_seconds(setup: Setup, gpu: Gpu) -> float:
    """The step is bound by memory: it reads and writes each weight, gradient and moment."""
    elements = weights_of(setup.recipe).trained / setup.shards
    width = 4 if setup.zero else setup.recipe.widths.trained
    sweeps = 3 if setup.optimizer.foreach_temporaries else 1  # foreach runs each operation over everything
    moved = elements * width * (3 + 2 * setup.optimizer.moments) * sweeps
    if setup.offload_optimizer:
        return moved * setup.local_ranks / _HOST_BYTES_A_SECOND
    return moved / (gpu.memory_bandwidth * 1e9 * EFFICIENCY[gpu.generation].bandwidth)


def _seconds_a_byte(machine: Machine, ranks: int) -> float:
    """A ring over `ranks` is as fast as its slowest link."""
    link = machine.gpu_link if ranks <= machine.gpus_per_node else min(machine.gpu_link, machine.node_link)
    return (ranks - 1) / ranks / (link * 1e9)


def _computed(spec: Spec, shape: ModelShape) -> Workload:
    """Compute is taken to be the same under every strategy: that of one GPU, with adapters in the mixed precision.

    FSDP and ZeRO skip some of autocast's casts, but in the measured runs they are never faster for it.
    """
    own_master = not spec.training.has_adapters and spec.master_weights and spec.training.is_mixed
    dtype = "fp32" if own_master else spec.layout.dtype
    workload = workload_for(
        spec.with_layout(strategy=unsharded_strategy(one_process=True), dtype=dtype), shape
    )
    widths = workload.recipe.widths
    if not widths.autocast:
        return workload
    return workload._replace(recipe=workload.recipe._replace(widths=widths._replace(adapters=2)))


def estimate_speed(spec: Spec, shapes: Shapes) -> Speed:
    layout, machine, shape = spec.layout, spec.machine, shapes.trained
    workload, passes = _computed(spec, shape), spec.grad_accum
    activations = activations_of(
        workload, layout.checkpointed_layers(shape.layers), layout.offload.activations, False
    )
    setup = setup_for(spec, recipe_for(spec.training, shape, spec.widths))
    traffic = traffic_of(setup, passes)
    one_pass = _pass_seconds(activations.work, machine.gpu, traffic.hooks / passes)
    one_pass += _pass_seconds(second_model(spec, workload, shapes).work, machine.gpu, 0)
    compute = passes * one_pass + _pass_seconds(Work(bytes_written=traffic.copied), machine.gpu, 0)

    among_shards, among_all = (
        _seconds_a_byte(machine, setup.shards if setup.shards > 1 else spec.mesh.ranks),
        _seconds_a_byte(machine, spec.mesh.ranks),
    )
    between_nodes = (
        traffic.between_nodes * machine.gpus_per_node * (1 - 1 / machine.nodes) / (machine.node_link * 1e9)
    )
    latency = traffic.collectives * COLLECTIVE_SECONDS * (spec.mesh.ranks - 1).bit_length()
    overlapped = traffic.overlapped * among_shards + between_nodes + latency
    communication = traffic.exposed * among_all + _not_hidden(overlapped, compute)
    communication += _not_hidden(traffic.last_backward * among_all, one_pass * _BACKWARD_SHARE)

    checkpoints = 2 * passes * activations.offloaded * activations.gradient / (machine.host_link * 1e9)
    offload = traffic.host / (machine.host_link * 1e9) + (
        _not_hidden(checkpoints, compute) if layout.offload_overlap else checkpoints
    )

    parts = {"compute": compute, "communication": communication, "offload": offload}
    parts["optimizer"] = _optimizer_seconds(setup, machine.gpu)
    seconds = sum(parts.values())
    return Speed(passes * spec.tokens_per_pass / seconds, seconds, parts)


def _not_hidden(transfer: float, compute: float) -> float:
    """A transfer beside compute still costs a little: its first and last pieces have nothing to hide behind."""
    return transfer - OVERLAP * min(transfer, compute)
