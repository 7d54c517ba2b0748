"""Set a trace beside the formula: what can be traced, and what the difference means for the plan."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ckptlaunch.common.errors import InputError
from ckptlaunch.estimate import margin
from ckptlaunch.estimate.legacy import estimate_memory, family_of, loss_is_liger, sequences_per_sample
from ckptlaunch.estimate.memory import STEP_PHASES, Memory
from ckptlaunch.hardware.machine import machine_for
from ckptlaunch.job import Job
from ckptlaunch.job.schema import changed, parse_value, spelled
from ckptlaunch.libraries import versions
from ckptlaunch.models.resolve import find_model, find_teacher, shape_from_config
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.request import FLAG, PLANNER
from ckptlaunch.rehearsal.child_process import Rehearsed

SCRIPTS_OWN = "the script's own config"
NO_EXTRAS = {"extra_memory": 0, "extra_resident": 0}
_NEAREST_STRATEGY = {"fsdp-hybrid": "fsdp", "zero1": "ddp", "zero2": "ddp", "zero3": "fsdp"}
# A smaller difference is the formula's own error, and nothing that the script does.
_SHARE_OF_A_PASS, _SHARE_OF_THE_STATE, _LEAST = 0.03, 0.002, 2**19


class Comparison(NamedTuple):
    plan: Plan  # with the traced figures
    formula_bytes: int | None
    extras: dict[str, int]
    stand_ins: dict[str, tuple[Any, Any]]  # job key → what was traced, and what the job has


def clean(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value if value is None else parse_value(key, value) for key, value in keys.items()}


def traceable(plan: Plan) -> Plan:
    """The nearest plan that runs without weights, a GPU or other ranks."""
    job = plan.job
    strategy = _NEAREST_STRATEGY.get(job.strategy, job.strategy)
    nearest: dict[str, Any] = {"strategy": strategy, "backend": family_of(strategy), "offload": ()}
    if job.quant not in (None, "nf4", "fp4"):
        nearest |= {"quant": "nf4", "double_quant": False}
    if loss_is_liger(job):
        nearest["loss"] = "plain"
    if job.optimizer.startswith("paged_"):
        nearest["optimizer"] = "adamw_bnb_8bit" if "8bit" in job.optimizer else "adamw_torch_fused"
    sources = {key: FLAG if key == "optimizer" else PLANNER for key in nearest}
    job = changed(job, **nearest, versions=versions.in_use({}))
    return replace(plan, job=job, sources={**plan.sources, **sources})


def loaded_shape(name: str, config: Mapping[str, Any], job: Job) -> ModelShape:
    """The named model's shape, unless the script changed its config or it cannot be looked up."""
    loaded = shape_from_config(name, config, SCRIPTS_OWN, bool(job.trust_remote_code), name)
    try:
        named = find_model(name, job.revision or "main", bool(job.trust_remote_code))
    except InputError:
        return loaded
    return named if named.parameters == loaded.parameters else loaded


def _formula(job: Job, shape: ModelShape, kernel_scratch: bool) -> Memory:
    teacher = find_teacher(job)
    return estimate_memory(job, shape, machine_for(job), teacher, kernel_scratch=kernel_scratch)


def job_as_traced(job: Job, rehearsed: Rehearsed) -> Job:
    ran = changed(job, **clean(rehearsed.ran or {}), **NO_EXTRAS)
    return changed(ran, optimizer=ran.optimizer or job.optimizer, eval_batch=0)


def extras_of(ran: Job, shape: ModelShape, trace: Mapping[str, Any]) -> dict[str, int]:
    """What the script holds beyond the formula. The optimizer's step shows the part that no batch changes."""
    formula = _formula(ran, shape, kernel_scratch=False)
    more = {phase: trace["phases"].get(phase, 0) - formula.phases[phase] for phase in STEP_PHASES}
    state = sum(formula.parts.get(part, 0) for part in ("weights", "optimizer", "teacher"))
    resident = more["optimizer"] * (more["optimizer"] > max(_SHARE_OF_THE_STATE * state, _LEAST))
    of_a_pass = more["loss"] - resident
    of_a_pass *= of_a_pass > max(_SHARE_OF_A_PASS * (formula.phases["loss"] - state), _LEAST)
    tokens = ran.micro_batch * sequences_per_sample(ran) * ran.seq_len
    return {"extra_memory": -(-of_a_pass // tokens), "extra_resident": resident}


def compare(plan: Plan, rehearsed: Rehearsed) -> Comparison:
    """In each phase, the traced figure plus the formula's difference between the job and what was traced."""
    trace, started = rehearsed.trace, traceable(plan).job
    assert trace is not None and rehearsed.job is not None and rehearsed.stated is not None
    if plan.shape is None or rehearsed.config is None:
        return Comparison(plan, None, NO_EXTRAS, {})
    in_force = Job(**rehearsed.job)
    ran = job_as_traced(in_force, rehearsed)
    found = {
        key: value
        for key, value in in_force.given().items()
        if value != getattr(started, key) and key not in ("model", "teacher", "env")
    }
    found |= {key: getattr(ran, key) for key in ("keep_logits", "padded", "teacher", "task", "trainer")}
    found |= {"seq_len": max(plan.job.seq_len, ran.seq_len), "quant": rehearsed.stated.get("quant")}
    job = changed(plan.job, **found | NO_EXTRAS)
    shape = loaded_shape(job.model, rehearsed.config, job)
    shape = plan.shape if shape.parameters == plan.shape.parameters else shape

    extras = extras_of(ran, shape, trace)
    formula, as_traced = _formula(job, shape, True), _formula(ran, shape, False)
    job = changed(job, **extras)
    memory = _formula(job, shape, True)
    phases = memory.phases | {
        phase: formula.phases[phase] + size - as_traced.phases[phase]
        for phase, size in trace["phases"].items()
    }
    stand_ins = _stand_ins(ran, job)
    peak_phase = max(STEP_PHASES, key=phases.__getitem__)
    parts = dict(memory.parts if stand_ins else trace["parts"])
    unexplained = phases[peak_phase] - sum(parts.values())
    part = max(parts, key=parts.__getitem__) if unexplained < 0 else "extra" if stand_ins else "workspace"
    parts[part] = parts.get(part, 0) + unexplained
    memory = memory._replace(
        peak_allocated_bytes=phases[peak_phase],
        peak_phase=peak_phase,
        parts=parts,
        phases=phases,
        required_bytes=margin.required(max(phases.values()), machine_for(job)),
    )
    notes = [note for note in rehearsed.notes if note not in plan.notes and not note.startswith("seq_len")]
    notes += [
        f"{key} is {spelled(getattr(job, key))} in the script, not {spelled(getattr(plan.job, key))}."
        for key in found
        if getattr(job, key) != getattr(plan.job, key) and key not in ("keep_logits", "padded")
    ]
    traced = replace(
        plan,
        job=job,
        shape=shape,
        memory=memory,
        notes=(*plan.notes, *notes),
        suggestions=() if memory.fits else plan.suggestions,
    )
    return Comparison(traced, formula.peak_allocated_bytes, extras, stand_ins)


def _stand_ins(ran: Job, job: Job) -> dict[str, tuple[Any, Any]]:
    keys = ("strategy", "offload", "quant", "loss", "optimizer", "micro_batch")
    differing = {
        key: (getattr(ran, key), getattr(job, key)) for key in keys if getattr(ran, key) != getattr(job, key)
    }
    if ran.seq_len + 1 < job.seq_len:  # a loop that shifts its batch drops one token
        differing["seq_len"] = ran.seq_len, job.seq_len
    for library, version in job.versions.items():
        if library in ("torch", "transformers") and version != ran.versions[library]:
            differing[library] = ran.versions[library], version
    return differing
