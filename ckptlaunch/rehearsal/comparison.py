"""Set a trace beside the formula: what can be traced, and what the difference means for the plan."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.units import gib
from ckptlaunch.estimate.memory import RESIDENT_PARTS, STEP_PHASES, Memory, estimate_memory, required_for
from ckptlaunch.estimate.phases import GENERATING_PHASES
from ckptlaunch.job.choices import FOUR_BIT_QUANTS
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.schema import parse_values, spelled
from ckptlaunch.job.values import same_value
from ckptlaunch.libraries import versions
from ckptlaunch.libraries.optimizers import find_optimizer
from ckptlaunch.models.resolve import as_stored, find_model, find_shapes, shape_from_config
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.planning.plan import Estimate, Plan
from ckptlaunch.rehearsal.child_process import Rehearsed, Trace
from ckptlaunch.spec import Spec, Training
from ckptlaunch.spec.job_keys import differing_keys, keys_of, with_keys
from ckptlaunch.spec.layout import SETUP_KEYS

SCRIPTS_OWN = "the script's own config"
NO_EXTRAS = {"extra_memory": 0, "extra_resident": 0}
# A smaller difference is the formula's own error, and nothing that the script does.
_SHARE_OF_A_PASS = 0.03
_SHARE_OF_THE_STATE = 0.002
_LEAST_BYTES = 2**19

_SHOWN_BY_THE_TRACE = ("keep_logits", "padded", "teacher", "task", "trainer")
_MAY_HAVE_A_STAND_IN = ("strategy", "offload", "quant", "loss", "optimizer", "micro_batch", "compile", "vllm")


class StandIn(NamedTuple):
    traced: Any
    job: Any


class Comparison(NamedTuple):
    plan: Plan  # with the traced figures
    formula_bytes: int | None
    extras: dict[str, int]
    stand_ins: dict[str, StandIn]  # by job key or library


def traceable(plan: Plan) -> Plan:
    """The nearest plan that runs without weights, a GPU or other ranks."""
    training, strategy = plan.spec.training, plan.spec.layout.strategy
    nearest: dict[str, Any] = {"strategy": strategy.rehearsal_stand_in or strategy.name, "offload": ()}
    if training.vllm != "none":
        nearest["vllm"] = "none"
    if training.compile:
        nearest["compile"] = False
    if training.quant not in (None, *FOUR_BIT_QUANTS):
        nearest |= {"quant": "nf4", "double_quant": False}
    if plan.spec.liger_arguments or training.kernels == "hub":
        nearest["kernels"] = "none"
    if plan.spec.fused_loss == "liger":
        nearest["loss"] = "plain"
    if find_optimizer(training.optimizer).paged:
        nearest["optimizer"] = "adamw_bnb_8bit" if "8bit" in training.optimizer else "adamw_torch_fused"
    spec = with_keys(plan.spec, nearest | {"versions": versions.in_use({})})
    return replace(plan, spec=spec, origins={**plan.origins, **dict.fromkeys(nearest, Origin.STAND_IN)})


def loaded_shape(name: str, config: Mapping[str, Any], training: Training) -> ModelShape:
    """The named model's shape, unless the script changed its config or it cannot be looked up."""
    loaded = shape_from_config(name, config, SCRIPTS_OWN, training.trust_remote_code, name)
    try:
        named = find_model(name, training.revision, training.trust_remote_code)
    except InputError:
        return as_stored(loaded, None)
    return named if named.parameters == loaded.parameters else as_stored(loaded, named)


def spec_as_traced(spec: Spec, rehearsed: Rehearsed) -> Spec:
    """The job that really ran in a trace."""
    ran = parse_values(rehearsed.ran)
    ran["optimizer"] = ran.get("optimizer") or spec.training.optimizer
    return with_keys(spec, ran | NO_EXTRAS | {"eval_batch": 0})


def shape_as_traced(shape: ModelShape, rehearsed: Rehearsed) -> ModelShape:
    """The model with the kernels that had stand-ins in a trace."""
    if not shape.kernel_packages:
        return shape
    return replace(shape, installed_kernels=tuple(rehearsed.kernel_packages))


def extras_of(ran: Spec, shape: ModelShape, trace: Trace) -> dict[str, int]:
    """What the script holds beyond the formula. The optimizer's step shows the part that no batch changes."""
    formula = _formula(ran, shape, kernel_scratch=False)
    more = {phase: trace["phases"].get(phase, 0) - formula.phases[phase] for phase in STEP_PHASES}
    state = sum(formula.parts.get(part, 0) for part in RESIDENT_PARTS)
    resident = _beyond_noise(more["optimizer"], _SHARE_OF_THE_STATE * state)
    in_a_pass = _beyond_noise(more["loss"] - resident, _SHARE_OF_A_PASS * (formula.phases["loss"] - state))
    return {"extra_memory": math.ceil(in_a_pass / ran.tokens_per_pass), "extra_resident": resident}


def _beyond_noise(size: int, noise: float) -> int:
    return size if size > max(noise, _LEAST_BYTES) else 0


def _formula(spec: Spec, shape: ModelShape, *, kernel_scratch: bool) -> Memory:
    return estimate_memory(spec, find_shapes(spec.training, shape), kernel_scratch=kernel_scratch)


def compare(plan: Plan, rehearsed: Rehearsed, trace: Trace) -> Comparison:
    """Gives each phase the traced figure, plus the formula's difference between the job and what was traced."""
    estimate, model = plan.estimate, plan.spec.training.model
    if estimate is None or model is None or rehearsed.config is None:
        return Comparison(plan, None, NO_EXTRAS, {})
    in_force = parse_values(rehearsed.in_force)
    ran = spec_as_traced(with_keys(traceable(plan).spec, in_force), rehearsed)
    found = in_force | _shown_by_the_trace(plan.spec, ran, rehearsed)
    without_extras = with_keys(plan.spec, found | NO_EXTRAS)
    shape = loaded_shape(model, rehearsed.config, without_extras.training)
    if shape.parameters == estimate.shapes.trained.parameters:
        shape = estimate.shapes.trained

    traced_shape = shape_as_traced(shape, rehearsed)
    extras = extras_of(ran, traced_shape, trace)
    spec = with_keys(without_extras, extras)
    formula = _formula(without_extras, shape, kernel_scratch=True)
    as_traced = _formula(ran, traced_shape, kernel_scratch=False)
    phases = {
        phase: traced + formula.phases[phase] - as_traced.phases[phase]
        for phase, traced in trace["phases"].items()
        if _was_really_run(phase, spec) and phase in formula.phases and phase in as_traced.phases
    }
    stand_ins = _stand_ins(ran, spec)
    has_the_jobs_parts = stand_ins.keys() <= {"kernels"}  # which only make the activations smaller
    memory = _with_traced_phases(spec, shape, phases, trace["parts"] if has_the_jobs_parts else None)
    traced_plan = replace(
        plan,
        spec=spec,
        estimate=Estimate(find_shapes(spec.training, shape), memory, estimate.speed),
        notes=(
            *plan.notes,
            *_notes(plan, without_extras, found, rehearsed),
            *_lost_room(estimate.memory, memory),
        ),
        reasons=plan.reasons if memory.verdict is estimate.memory.verdict else _by_the_formula(plan),
        suggestions=() if memory.has_room else plan.suggestions,
    )
    return Comparison(traced_plan, formula.peak_allocated_bytes, extras, stand_ins)


def _was_really_run(phase: str, spec: Spec) -> bool:
    """vLLM needs a GPU, and a reward model got only the rows of a shortened step. The formula stands for both."""
    return phase != "rewards" and not (phase == "generation" and spec.training.vllm != "none")


def _shown_by_the_trace(planned: Spec, ran: Spec, rehearsed: Rehearsed) -> dict[str, Any]:
    traced = keys_of(ran)
    shown = {key: traced[key] for key in _SHOWN_BY_THE_TRACE}
    if ran.training.reference != "none" and same_value("model", shown["teacher"], planned.training.model):
        shown["teacher"] = planned.training.teacher  # the reference that the job has anyway
    shown["seq_len"] = max(planned.training.seq_len, ran.training.seq_len)
    if ran.training.images and not planned.training.images:
        shown |= {key: traced[key] for key in ("images", "image_pixels")}
    shown["quant"] = (rehearsed.stated or {}).get("quant")  # not the kind that stood in for it
    return shown


def _with_traced_phases(
    spec: Spec, shape: ModelShape, traced_phases: Mapping[str, int], traced_parts: Mapping[str, int] | None
) -> Memory:
    """The job's memory with its step phases replaced. The trace's parts hold only if it was of the job itself."""
    memory = _formula(spec, shape, kernel_scratch=True)
    phases = {**memory.phases, **traced_phases}
    in_step = (*STEP_PHASES, *(phase for phase in GENERATING_PHASES if phase in phases))
    peak_phase = max(in_step, key=phases.__getitem__)
    if peak_phase not in traced_phases:
        traced_parts = None
    parts = dict(traced_parts or memory.parts)
    unexplained = phases[peak_phase] - sum(parts.values())
    if spec.relies_on_hub_kernels and 0 < -unexplained <= parts.get("activations", 0):
        part = "activations"
    elif unexplained < 0:
        part = max(parts, key=parts.__getitem__)
    else:
        part = "workspace" if traced_parts else "extra"
    parts[part] = parts.get(part, 0) + unexplained
    required = required_for(phases, spec)
    host_phases = memory.host_phases
    if spec.machine.on_cpu:  # the ranks' tensors are in host memory
        more = spec.machine.gpus_per_node * (required - memory.required_bytes)
        host_phases = {phase: size + more for phase, size in host_phases.items()}
    return memory._replace(
        peak_allocated_bytes=phases[peak_phase],
        peak_phase=peak_phase,
        parts=parts,
        phases=phases,
        required_bytes=required,
        host_bytes=max(host_phases.values()),
        host_phases=host_phases,
    )


def _notes(plan: Plan, spec: Spec, found: Mapping[str, Any], rehearsed: Rehearsed) -> list[str]:
    notes = [note for note in rehearsed.notes if note not in plan.notes and not note.startswith("seq_len")]
    planned = keys_of(plan.spec)
    for key, value in differing_keys(plan.spec, spec).items():
        if key in found and key not in ("keep_logits", "padded"):
            notes.append(f"{key} is {spelled(value)} in the script, not {spelled(planned[key])}.")
    return notes


def _by_the_formula(plan: Plan) -> dict[str, str]:
    """The plan's reasons, marked where they rest on figures that the trace has overturned."""
    return {
        key: f"by the formula, {why}" if key in SETUP_KEYS and plan.origins[key] is Origin.PLANNER else why
        for key, why in plan.reasons.items()
    }


def _lost_room(planned: Memory, traced: Memory) -> list[str]:
    """Says how to get the headroom back, where the search left it by the formula and the trace takes it."""
    if not planned.has_room or traced.has_room_on_gpu:
        return []
    more = traced.required_bytes - planned.required_bytes
    note = f"The setup was chosen by the formula, and the trace needs {gib(more)} more."
    headroom = math.ceil(100 * (traced.headroom + more / traced.capacity_bytes)) / 100
    if headroom < 1:
        note += f" --headroom {headroom} makes the search leave that free too."
    return [note]


def _stand_ins(ran: Spec, spec: Spec) -> dict[str, StandIn]:
    traced, own = keys_of(ran), keys_of(spec)
    differing = {
        key: StandIn(traced[key], own[key]) for key in _MAY_HAVE_A_STAND_IN if traced[key] != own[key]
    }
    if spec.relies_on_hub_kernels:
        differing["kernels"] = StandIn(traced["kernels"], own["kernels"])
    if traced["seq_len"] + 1 < own["seq_len"]:  # a loop that shifts its batch drops one token
        differing["seq_len"] = StandIn(traced["seq_len"], own["seq_len"])
    for library in ("torch", "transformers"):
        if traced["versions"][library] != own["versions"][library]:
            differing[library] = StandIn(traced["versions"][library], own["versions"][library])
    return differing
