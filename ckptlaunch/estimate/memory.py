"""The memory of a job: the fullest moment of each phase, on one GPU and on one node's host."""

from collections.abc import Sequence
from operator import add
from typing import NamedTuple

from ckptlaunch.estimate import margin
from ckptlaunch.estimate.activations import Activations, activations_of, inference_peak
from ckptlaunch.estimate.second_model import SecondModel, second_model
from ckptlaunch.estimate.strategies import footprint_of, setup_for
from ckptlaunch.estimate.strategies.footprint import Footprint, Held, quantising_peak
from ckptlaunch.estimate.weights import weights_of
from ckptlaunch.estimate.workload import Workload, workload_for
from ckptlaunch.models.resolve import Shapes
from ckptlaunch.spec import Spec

STEP_PHASES = ("forward", "loss", "backward", "optimizer")


class Memory(NamedTuple):
    peak_allocated_bytes: int
    peak_phase: str
    parts: dict[str, int]
    phases: dict[str, int]
    required_bytes: int
    capacity_bytes: int
    host_bytes: int
    host_phases: dict[str, int]
    host_capacity_bytes: int | None
    loads_on_host: bool  # a quantised model that one card cannot hold whole
    checkpointing_helps: (
        bool  # the worst moment holds a block that is not checkpointed, or an earlier one's tensors
    )

    @property
    def fits_gpu(self) -> bool:
        return self.required_bytes <= self.capacity_bytes

    @property
    def fits_host(self) -> bool:
        return self.host_capacity_bytes is None or self.host_bytes <= self.host_capacity_bytes

    @property
    def fits(self) -> bool:
        return self.fits_gpu and self.fits_host


class _Moment(NamedTuple):
    """Bytes above the resident weights and optimizer state."""

    total: int
    unit: int
    gradients: int
    buffers: int
    activations: int
    working: int  # the running unit's own tensors


def _fullest(held: Held, others: Sequence[int], own: Sequence[int], start: int, stop: int) -> _Moment:
    totals = list(map(add, map(add, held.gradients, held.buffers), map(add, others, own)))
    unit = totals.index(max(totals[start:stop]), start)
    return _Moment(totals[unit], unit, held.gradients[unit], held.buffers[unit], others[unit], own[unit])


def _step_moments(
    spec: Spec, activations: Activations, footprint: Footprint, second: SecondModel
) -> dict[str, _Moment]:
    profiles, head = activations.profiles, len(activations.profiles) - 1
    outputs = profiles[head].left - activations.tied_gradient if spec.training.keep_logits else 0
    # A loop that holds its output still has the last one during the next forward.
    forward = [profile.forward_peak + outputs for profile in profiles]
    forward[head] = max(
        forward[head], second.forward_peak + profiles[head].kept * spec.training.task.has_reference
    )
    entering = [outputs] + [outputs + activations.gradient] * head
    before = [profile.kept + activations.gradient for profile in profiles]
    after = [profile.left + activations.gradient for profile in profiles]
    after[0] = -activations.tied_gradient
    found: dict[str, list[_Moment]] = {"forward": [], "loss": [], "backward": []}
    for one in footprint.passes:
        backward = [
            p.backward_peak_with_gradients if one.keeps_gradients else p.backward_peak for p in profiles
        ]
        found["forward"].append(_fullest(one.forward, activations.under_forward, forward, 0, head))
        found["loss"].append(_fullest(one.forward, activations.under_forward, forward, head, head + 1))
        found["loss"].append(_fullest(one.backward, activations.under_backward, backward, head, head + 1))
        found["backward"].append(_fullest(one.backward, activations.under_backward, backward, 0, head))
        found["backward"].append(_fullest(one.reduce, activations.under_backward, after, 0, head + 1))
        if one.before_forward and one.before_backward:
            found["forward"].append(
                _fullest(one.before_forward, activations.under_forward, entering, 0, head + 1)
            )
            found["backward"].append(
                _fullest(one.before_backward, activations.under_backward, before, 0, head)
            )
    step = (footprint.step_gradients, footprint.step_buffers, outputs, footprint.step_temporaries)
    return {phase: max(moments) for phase, moments in found.items()} | {
        "optimizer": _Moment(sum(step), -1, *step)
    }


def _evaluation(spec: Spec, workload: Workload, footprint: Footprint, second: SecondModel) -> int:
    if spec.eval_batch == 0:
        return 0
    batch = spec.eval_batch * spec.training.task.sequences_per_sample
    evaluated = workload._replace(
        batch=batch, padded=spec.padded or spec.eval_batch > spec.layout.micro_batch, keep_logits=False
    )
    return footprint.inference_buffers + max(
        inference_peak(evaluated), second.forward_peak * batch // workload.batch
    )


def estimate_memory(spec: Spec, shapes: Shapes, *, kernel_scratch: bool = True) -> Memory:
    """`kernel_scratch=False` leaves out what kernels allocate inside themselves, to compare with a trace."""
    layout, machine = spec.layout, spec.machine
    workload = workload_for(spec, shapes.trained, kernel_scratch)
    checkpointed = layout.checkpointed_layers(shapes.trained.layers)
    activations = activations_of(workload, checkpointed, layout.offload.activations, layout.uses_fsdp1)
    setup = setup_for(spec, workload.recipe)
    if spec.training.is_quantised and layout.strategy.shards_weights:
        whole = quantising_peak(setup, weights_of(workload.recipe))
        setup = setup._replace(loads_on_host=margin.required(whole, machine) > machine.gpu_memory)
    footprint, second = footprint_of(setup), second_model(spec, workload, shapes)
    workspace = margin.blas_workspace(machine.gpu) * kernel_scratch
    resident = (
        footprint.weights + footprint.optimizer + second.resident + workspace + spec.training.extra_resident
    )
    extra_in_loss = spec.training.extra_memory * workload.tokens

    moments = _step_moments(spec, activations, footprint, second)
    phases = {"load": footprint.load + second.resident}
    phases |= {phase: resident + moment.total for phase, moment in moments.items()}
    phases["loss"] += extra_in_loss
    evaluation = _evaluation(spec, workload, footprint, second)
    phases["evaluation"] = evaluation and resident + footprint.idle + evaluation
    phases["save"] = resident + footprint.idle + footprint.save_buffers

    peak_phase = max(STEP_PHASES, key=phases.__getitem__)
    peak = moments[peak_phase]
    parts = {
        "weights": footprint.weights,
        "teacher": second.resident,
        "optimizer": footprint.optimizer,
        "gradients": peak.gradients,
        "buffers": peak.buffers,
        "activations": peak.activations + min(peak.working, 0),
        "logits" if peak_phase == "loss" else "temporaries": max(peak.working, 0),
        "workspace": workspace,
        "extra": spec.training.extra_resident + extra_in_loss * (peak_phase == "loss"),
    }

    pinned = activations.offloaded * margin.pinned_size(activations.gradient) * machine.gpus_per_node
    training = footprint.host_resident + second.host + pinned
    host = {
        "load": footprint.host_load + second.host_load,
        "training": training,
        "save": training + footprint.host_save,
    }
    host = {
        phase: size + machine.gpus_per_node * margin.process_memory(machine.gpu)
        for phase, size in host.items()
    }
    worst = max(max(phases.values()), phases["loss"] + margin.output_upcast(workload))
    required = margin.required(worst, machine)
    if machine.gpu.name == "cpu":  # the ranks' tensors are in host memory too
        host = {phase: size + machine.gpus_per_node * required for phase, size in host.items()}
    return Memory(
        peak_allocated_bytes=phases[peak_phase],
        peak_phase=peak_phase,
        parts={name: size for name, size in parts.items() if size},
        phases=phases,
        required_bytes=required,
        capacity_bytes=machine.gpu_memory,
        host_bytes=max(host.values()),
        host_phases=host,
        host_capacity_bytes=machine.host_memory,
        loads_on_host=setup.loads_on_host,
        checkpointing_helps=peak.unit > checkpointed and phases[peak_phase] >= max(phases.values()),
    )
