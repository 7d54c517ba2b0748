"""From a request to a Plan."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.units import gib
from ckptlaunch.estimate.legacy import estimate_memory
from ckptlaunch.hardware import detect
from ckptlaunch.hardware.machine import machine_for
from ckptlaunch.job import Job
from ckptlaunch.job.schema import changed
from ckptlaunch.models.resolve import find_model, find_teacher
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.planning import cautions, explain
from ckptlaunch.planning.defaults import ASSUMED_GPU, Filled, fill_defaults
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.request import DEFAULT, FLAG, PLANNER, Request
from ckptlaunch.planning.search import Candidate, Search, layouts, micro_batches, setups
from ckptlaunch.planning.suggestions import suggestions
from ckptlaunch.planning.validity import refuse_contradictory_pins

# QLoRA is slower and loses precision, so it has to save at least this share of LoRA's memory to be worth it.
_WORTHWHILE_SAVING = 0.2


def make_plan(job: Job) -> Plan:
    """Fill in a job's open keys and choose the fastest setup that fits. Raises InputError on bad input."""
    return plan_request(Request(job, dict.fromkeys(job.given(), "job")))


def plan_request(
    request: Request, *, without_gpus: str = ASSUMED_GPU, shape: ModelShape | None = None
) -> Plan:
    """`shape` stands in for looking the job's model up."""
    asked = request.job
    if shape is None:
        if asked.model is None:
            raise InputError("No model is named. Give --model with a size such as 7b, a hub id or a folder.")
        shape = find_model(asked.model, asked.revision or "main", bool(asked.trust_remote_code))
    model = shape
    teacher = find_teacher(asked)
    devices = cache(partial(detect.visible_devices, {**os.environ, **(asked.env or {})}))

    def prepare(change: dict[str, Any]) -> tuple[Filled, Search]:
        sources = {**request.sources, **dict.fromkeys(change, FLAG)}
        altered = replace(request, job=changed(asked, **change), sources=sources)
        filled = fill_defaults(altered, model, without_gpus=without_gpus, devices=devices)
        refuse_contradictory_pins(filled.job, model)
        return filled, Search(filled.job, model, teacher, request.excluded)

    def attempt(
        change: dict[str, Any], find: Callable[[Search], Candidate | None] = Search.any_fit
    ) -> Candidate | None:
        try:
            return find(prepare(change)[1])
        except InputError:
            return None

    filled, search = prepare({})
    chosen = search.fastest() or search.nearest_miss()
    job, memory = chosen.job, chosen.memory
    others = explain.alternatives(search, chosen) if memory.fits else []
    sources = _with_choices(filled, job)
    return Plan(
        job=job,
        sources=sources,
        shape=shape,
        memory=memory,
        speed=chosen.speed,
        reasons=explain.reasons(filled.job, job, sources, others, memory.fits),
        notes=(*request.changes, *filled.notes, *_notes(request, job, shape)),
        warnings=(*cautions.warnings(job, sources, shape, memory), *_against_lora(search, chosen, attempt)),
        run_only=tuple(cautions.run_only(job, shape, memory)),
        alternatives=tuple(others),
        suggestions=() if memory.fits else tuple(suggestions(asked, filled.job, chosen, attempt)),
    )


def plan_without_estimate(request: Request, why: str, *, without_gpus: str = ASSUMED_GPU) -> Plan:
    """For a model that cannot be estimated: the pinned strategy, with nothing else switched on."""
    filled = fill_defaults(request, None, without_gpus=without_gpus)
    asked = filled.job
    refuse_contradictory_pins(asked, None)
    job = layouts(asked, setups(asked, request.excluded)[0], micro_batches(asked)[-1])[0]
    job = changed(
        job,
        activation_checkpointing=job.activation_checkpointing
        or ("full" if "activations" in job.offload else "none"),
    )
    sources = _with_choices(filled, job)
    return Plan(
        job=job,
        sources=sources,
        reasons=explain.reasons(asked, job, sources, [], None),
        notes=(*request.changes, *filled.notes),
        warnings=(f"Memory was not estimated: {why}",),
    )


def _with_choices(filled: Filled, job: Job) -> dict[str, str]:
    return {
        key: filled.sources.get(key, DEFAULT if getattr(job, key) is None else PLANNER)
        for key in job.to_dict()
    }


def _notes(request: Request, job: Job, shape: ModelShape) -> Iterator[str]:
    if any(block.experts for block in shape.blocks):
        yield "Tokens are taken to spread evenly over the experts."
    if request.job.strategy is None and request.job.backend is None and job.offload:
        yield from (f"{family} was not considered: {why}." for family, why in request.excluded.items())


def qlora_saving(job: Job, shape: ModelShape, teacher: ModelShape | None = None) -> tuple[int, float]:
    """What a QLoRA job needs less than LoRA with the same setup: in bytes, and as a share of LoRA's need."""
    lora = changed(job, mode="lora", quant=None)
    quantised, plain = (
        estimate_memory(each, shape, machine_for(job), teacher).required_bytes for each in (job, lora)
    )
    return plain - quantised, 1 - quantised / plain


def _against_lora(
    search: Search, chosen: Candidate, attempt: Callable[..., Candidate | None]
) -> Iterator[str]:
    """Sharding shrinks what QLoRA saves, while its overheads stay."""
    job = chosen.job
    if job.mode != "qlora" or search.shape.quantization is not None or "params" in job.offload:
        return  # offloaded, its saving is in host memory and in traffic
    saved, share = qlora_saving(job, search.shape, search.teacher)
    if share >= _WORTHWHILE_SAVING:
        return
    lora = attempt({"mode": "lora", "quant": None}, Search.fastest)
    saving = f"saves only {gib(saved)}" if saved > 0 else f"takes {gib(-saved)} more than LoRA"
    if lora is None:
        yield f"QLoRA {saving} here. LoRA would need {gib(chosen.memory.required_bytes + saved)}, which does not fit."
    else:
        gain = chosen.speed.step_seconds / lora.speed.step_seconds
        yield (
            f"QLoRA {saving} here. --mode lora would need {gib(lora.memory.required_bytes)}, run at "
            f"{gain:.2f}× the speed and keep 16-bit weights."
        )
