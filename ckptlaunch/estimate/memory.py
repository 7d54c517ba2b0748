"""The memory of a job: the fullest moment of each phase, on one GPU and on one node's host."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from ckptlaunch.estimate import margin, vllm
from ckptlaunch.estimate.frozen_models import Role
from ckptlaunch.estimate.holdings import Holdings, holdings_of
from ckptlaunch.estimate.host import host_phases
from ckptlaunch.estimate.moment import Moment
from ckptlaunch.estimate.phases import PHASES, phases_of
from ckptlaunch.estimate.verdict import Verdict
from ckptlaunch.models.resolve import Shapes
from ckptlaunch.spec import Spec

# The parts of a peak that stay from one step to the next.
RESIDENT_PARTS = ("weights", "optimizer", *Role)
# The phases that a step of any task has.
STEP_PHASES = tuple(phase.name for phase in PHASES if phase.in_step and phase.only_for is None)


class Memory(NamedTuple):
    peak_allocated_bytes: int  # in an optimizer step
    peak_phase: str
    parts: dict[str, int]  # of that peak
    phases: dict[str, int]
    required_bytes: int  # the worst phase, with the margin
    context_bytes: int  # the part of the margin that every run takes
    capacity_bytes: int
    host_bytes: int
    host_phases: dict[str, int]
    host_capacity_bytes: int | None
    usual_host_bytes: int  # of such a node, which stands in where the capacity is not known
    headroom: float
    loads_on_host: bool  # a quantised model that one card cannot hold whole
    checkpointing_helps: bool  # the worst moment holds tensors of a block that is not checkpointed
    vllm_starts: bool = True  # false where its share does not hold its weights and one sequence

    @property
    def fits_gpu(self) -> bool:
        return self.vllm_starts and self.required_bytes <= self.capacity_bytes

    @property
    def fits_host(self) -> bool:
        return self.host_capacity_bytes is None or self.host_bytes <= self.host_capacity_bytes

    @property
    def fits(self) -> bool:
        return self.fits_gpu and self.fits_host

    @property
    def tensors_fit(self) -> bool:
        """Whether the card would do if the allocator had no slack."""
        return self.vllm_starts and max(self.phases.values()) + self.context_bytes <= self.capacity_bytes

    @property
    def has_room_on_gpu(self) -> bool:
        return self.vllm_starts and self.required_bytes <= margin.less_headroom(
            self.capacity_bytes, self.headroom
        )

    @property
    def needs_unusual_host(self) -> bool:
        """Whether the host's size is not known, and the job needs more than such a node usually has."""
        return self.host_capacity_bytes is None and self.host_bytes > self.usual_host_bytes

    @property
    def has_room_on_host(self) -> bool:
        if self.host_capacity_bytes is None:
            return not self.needs_unusual_host
        return self.host_bytes <= margin.less_headroom(self.host_capacity_bytes, self.headroom)

    @property
    def has_room(self) -> bool:
        """Whether the job fits with its headroom to spare."""
        return self.has_room_on_gpu and self.has_room_on_host

    @property
    def verdict(self) -> Verdict:
        if self.has_room:
            return Verdict.FITS
        return Verdict.TIGHT if self.tensors_fit and self.fits_host else Verdict.NO


def estimate_memory(
    spec: Spec, shapes: Shapes, *, kernel_scratch: bool = True, under_run: bool = True
) -> Memory:
    """Estimates a job's memory.

    `kernel_scratch=False` leaves out what kernels allocate inside themselves, to compare with a trace.
    `under_run=False` counts the host as any other launcher would leave it.
    """
    machine = spec.machine
    rank = holdings_of(spec, shapes, kernel_scratch=kernel_scratch, under_run=under_run)
    phases = phases_of(rank)
    moments = {phase.name: phase.fullest(rank) for phase in phases}
    totals = {name: moment.total + vllm.reserved_in(name, spec) for name, moment in moments.items()}
    if not spec.eval_batch:
        totals["evaluation"] = 0

    peak_phase = max([phase.name for phase in phases if phase.in_step], key=totals.__getitem__)
    peak = moments[peak_phase]
    worst = max(totals.values())
    required = required_for(totals | {"loss": totals["loss"] + margin.output_upcast(rank.workload)}, spec)
    on_host = host_phases(rank, totals, required)
    return Memory(
        peak_allocated_bytes=totals[peak_phase],
        peak_phase=peak_phase,
        parts=_parts(rank, peak, peak_phase),
        phases=totals,
        required_bytes=required,
        context_bytes=margin.context(machine),
        capacity_bytes=machine.gpu_memory,
        host_bytes=max(on_host.values()),
        host_phases=on_host,
        host_capacity_bytes=machine.host_memory,
        usual_host_bytes=margin.usual_host_memory(machine),
        headroom=machine.headroom,
        loads_on_host=rank.settings.loads_on_host,
        checkpointing_helps=totals[peak_phase] == worst and peak.unit > rank.checkpointed,
        vllm_starts=vllm.starts(spec, shapes.trained),
    )


def required_for(phases: Mapping[str, int], spec: Spec) -> int:
    """What a card must have for the fullest of these phases. vLLM's share is exact, and needs no slack."""
    if not spec.training.colocates_vllm:
        return margin.required(max(phases.values()), spec.machine)
    reserved = {name: vllm.reserved_in(name, spec) for name, size in phases.items() if size}
    return max(margin.required(phases[name] - size, spec.machine) + size for name, size in reserved.items())


def _parts(rank: Holdings, peak: Moment, phase: str) -> dict[str, int]:
    """Splits a moment into the parts that a plan shows."""
    # A unit's own figure is negative where it has handed on a tensor that is counted among the activations.
    handed_on = min(peak.working, 0)
    working_name = "logits" if phase == "loss" else "temporaries"
    frozen_weights: Counter[str] = Counter()
    for frozen in rank.frozen:
        name = (
            rank.spec.training.task.reference_part if frozen.model.is_reference else frozen.model.role.value
        )
        frozen_weights[name] += frozen.resident
    parts = {
        "weights": rank.footprint.weights,
        **frozen_weights,
        "optimizer": rank.footprint.optimizer,
        "gradients": peak.gradients,
        "buffers": peak.buffers,
        "activations": peak.activations + handed_on + rank.image_batches,
        working_name: peak.working - handed_on,
        "kv_cache": peak.cache,
        "vllm": vllm.reserved_in(phase, rank.spec),
        "workspace": rank.workspace,
        "extra": rank.spec.training.extra_resident + peak.extra,
    }
    return {name: size for name, size in parts.items() if size}
