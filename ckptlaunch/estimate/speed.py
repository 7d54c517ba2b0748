"""The time of one optimizer step: compute, collectives and offload traffic, less what overlaps."""

from functools import lru_cache
from typing import NamedTuple

from ckptlaunch.estimate import rates
from ckptlaunch.estimate.activations import offloaded_checkpoints, work_of
from ckptlaunch.estimate.frozen_models import frozen_models
from ckptlaunch.estimate.generation_time import generation_seconds
from ckptlaunch.estimate.profile import Work
from ckptlaunch.estimate.recipe import Recipe, recipe_for
from ckptlaunch.estimate.strategies import frozen_footprint_of, traffic_of
from ckptlaunch.estimate.strategies.footprint import Traffic
from ckptlaunch.estimate.strategies.strategy_settings import StrategySettings, settings_for
from ckptlaunch.estimate.weights import weights_of
from ckptlaunch.estimate.workload import Workload, workload_for
from ckptlaunch.hardware.gpus import Gpu
from ckptlaunch.job.choices import Dtype
from ckptlaunch.models.resolve import Shapes
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.spec import Spec, Training
from ckptlaunch.spec.widths import HALF, SINGLE, widths_as_loaded

OVERLAP = 0.8  # the share of compute that a transfer can hide behind
OVERLAP_WITH_EXPERTS = 0.27  # likewise for collectives, which wait for the rank that routing has slowed most
_HOST_BYTES_PER_SECOND = 60e9  # what a node's cores stream through the CPU optimizer
_BACKWARD_SHARE = 2 / 3


class Speed(NamedTuple):
    tokens_per_second_per_gpu: float
    step_seconds: float
    parts: dict[str, float]  # compute, optimizer, and the communication and offload that are not hidden


def estimate_speed(spec: Spec, shapes: Shapes) -> Speed:
    gpu = rates.as_measured(spec.machine)
    passes = spec.grad_accum
    workload = _computed_workload(spec, shapes.trained)
    checkpointed = spec.layout.checkpointed_layers(shapes.trained.layers)
    settings = settings_for(spec, recipe_for(spec.training, shapes.trained, spec.widths))
    traffic = traffic_of(settings, passes)

    efficiency = rates.efficiency_of(spec.training, workload, gpu)
    work = work_of(workload, checkpointed, training=True)

    one_pass = rates.seconds_of(work, gpu, efficiency, hooks=traffic.hooks / passes)
    ring = _ring_attention_seconds(spec, work, gpu, efficiency)
    for frozen in frozen_models(spec, workload, shapes):
        seconds = rates.seconds_of(work_of(frozen.workload, 0, training=False), gpu, efficiency)
        one_pass += seconds * frozen.passes_per_step / passes
        if frozen.has_own_weights:
            own_settings = settings._replace(recipe=frozen.workload.recipe._replace(widths=spec.widths))
            footprint = frozen_footprint_of(own_settings, is_reference=frozen.is_reference)
            traffic = traffic.with_gathers(frozen.passes_per_step * footprint.fetched)
    compute = passes * one_pass + rates.seconds_of(Work(bytes_written=traffic.copied), gpu, efficiency)
    overlap = OVERLAP_WITH_EXPERTS if shapes.trained.has_experts else OVERLAP
    collectives = _communication_seconds(spec, traffic, compute=compute, one_pass=one_pass, overlap=overlap)

    parts = {
        "compute": compute,
        "communication": collectives + passes * ring,
        "offload": _offload_seconds(spec, traffic, workload, checkpointed, compute=compute),
        "optimizer": _optimizer_seconds(settings, gpu),
    }
    if spec.training.generates:
        # A decoding step is bound by the width of the weights that it reads, so a full model keeps its own.
        decoded = workload if spec.training.has_adapters else workload_for(spec, shapes.trained)
        parts["generation"] = spec.generations_per_step * generation_seconds(spec, decoded, settings)
    seconds = sum(parts.values())
    tokens = passes * spec.tokens_per_pass / spec.mesh.context
    return Speed(tokens_per_second_per_gpu=tokens / seconds, step_seconds=seconds, parts=parts)


def _computed_workload(spec: Spec, shape: ModelShape) -> Workload:
    """The pass whose compute is counted under every strategy: one GPU's, with adapters in the mixed precision.

    FSDP and ZeRO skip some of autocast's casts, but in the measured runs they are never faster for it.
    Experts are the exception: autocast passes them by, so they compute in the width that the strategy gives them.
    """
    training = spec.training
    if shape.has_experts:
        return workload_for(spec, shape)
    steps_fp32_weights = not training.has_adapters and training.is_mixed and spec.master_weights
    recipe = _computed_recipe(training, shape, "fp32" if steps_fp32_weights else spec.layout.dtype)
    return workload_for(spec, shape)._replace(recipe=recipe, linears_save_inputs=False)


@lru_cache(maxsize=16)
def _computed_recipe(training: Training, shape: ModelShape, dtype: Dtype) -> Recipe:
    widths = widths_as_loaded(training, dtype)
    return recipe_for(training, shape, widths._replace(adapters=HALF) if widths.autocast else widths)


def _communication_seconds(
    spec: Spec, traffic: Traffic, *, compute: float, one_pass: float, overlap: float
) -> float:
    """The time in collectives that compute does not hide."""
    machine = spec.machine
    mesh = spec.mesh
    among_all = rates.ring_seconds_per_byte(machine, mesh.ranks)
    among_shards = (
        rates.ring_seconds_per_byte(machine, mesh.ranks_per_copy) if mesh.ranks_per_copy > 1 else among_all
    )

    leaving_a_node = traffic.between_nodes * machine.gpus_per_node * (1 - 1 / machine.nodes)
    between_nodes = leaving_a_node / (machine.node_link * rates.GIGA)
    tree_depth = (mesh.ranks - 1).bit_length()
    latency = traffic.collectives * rates.COLLECTIVE_SECONDS * tree_depth

    exposed = traffic.exposed * among_all
    beside_compute = _not_hidden(
        traffic.overlapped * among_shards + between_nodes + latency, compute, overlap
    )
    beside_last_backward = _not_hidden(traffic.last_backward * among_all, one_pass * _BACKWARD_SHARE, overlap)
    return exposed + beside_compute + beside_last_backward


def _ring_attention_seconds(spec: Spec, work: Work, gpu: Gpu, efficiency: rates.Efficiency) -> float:
    """The time in passing keys and values round that one pass does not hide. Only attention runs beside it."""
    transfer = work.bytes_sent / rates.slowest_link(spec.machine, spec.mesh.context)
    return _not_hidden(transfer, rates.attention_seconds(work, gpu, efficiency))


def _offload_seconds(
    spec: Spec, traffic: Traffic, workload: Workload, checkpointed: int, *, compute: float
) -> float:
    """The time in copies to and from the host that compute does not hide."""
    rate = spec.machine.host_link * rates.GIGA
    state = traffic.host / rate
    if not spec.layout.offload.activations:
        return state
    copies = 2 * spec.grad_accum * offloaded_checkpoints(workload, checkpointed)  # out, and back
    checkpoints = copies * workload.hidden_bytes / rate
    return state + (_not_hidden(checkpoints, compute) if spec.layout.offload_overlap else checkpoints)


def _optimizer_seconds(settings: StrategySettings, gpu: Gpu) -> float:
    """The time of the update, which is bound by memory."""
    optimizer = settings.optimizer
    elements = weights_of(settings.recipe).trained / settings.shards
    width = SINGLE if settings.strategy.uses_deepspeed else settings.recipe.widths.trained
    accesses = 3 + 2 * optimizer.moments  # it reads the gradient, and reads and writes the rest
    sweeps = 3 if optimizer.foreach_temporaries else 1  # foreach runs each operation over everything
    moved = elements * width * accesses * sweeps
    if settings.optimizer_on_host:
        return moved * settings.local_ranks / _HOST_BYTES_PER_SECOND
    return moved / rates.memory_rate(gpu)


def _not_hidden(transfer: float, compute: float, overlap: float = OVERLAP) -> float:
    """What a transfer beside compute still costs. Its first and last pieces have nothing to hide behind."""
    return transfer - overlap * min(transfer, compute)
