"""From a request to a Plan."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from typing import Any

from ckptlaunch.common.errors import InputError
from ckptlaunch.estimate.memory import Memory
from ckptlaunch.hardware.visible_gpus import visible_devices
from ckptlaunch.job import Job
from ckptlaunch.job.origin import Origin
from ckptlaunch.models.resolve import find_model, find_shapes
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.planning.alternatives import alternatives
from ckptlaunch.planning.doubts import not_understood
from ckptlaunch.planning.gains import gains
from ckptlaunch.planning.ideas import Fitting
from ckptlaunch.planning.layers import Layer
from ckptlaunch.planning.layouts import placements, with_micro_batch
from ckptlaunch.planning.loop_sharding import loop_warnings
from ckptlaunch.planning.machine_defaults import ASSUMED_GPU
from ckptlaunch.planning.pins import Pins, refuse_contradictions
from ckptlaunch.planning.plan import Estimate, Plan
from ckptlaunch.planning.qlora import AS_LORA, poor_saving_warning
from ckptlaunch.planning.reasons import reasons
from ckptlaunch.planning.reformulations import (
    objects_to_stored_choices,
    overruled_objections,
    refuse_what_the_script_forbids,
    wider_contexts,
)
from ckptlaunch.planning.request import Request
from ckptlaunch.planning.resolution import Resolution, resolve
from ckptlaunch.planning.rules.cautions import CAUTIONS
from ckptlaunch.planning.rules.job_rule import Case
from ckptlaunch.planning.rules.obstacles import obstacle
from ckptlaunch.planning.sample_images import image_notes
from ckptlaunch.planning.search import Candidate, Search
from ckptlaunch.planning.stored_plans import has_its_precision, planners_choices
from ckptlaunch.planning.suggestions import Suggestion, suggestions
from ckptlaunch.planning.without_pins import with_note_on_pins
from ckptlaunch.spec import Spec

_REOPENED = "The stored plan's own choices were made for another job, so they were searched again."
_MASTER_WEIGHTS_KEPT = "master_weights: false → true, as no setup without them works and fits."


def make_plan(job: Job) -> Plan:
    """Fill in a job's open keys and choose the fastest setup that fits. Raises InputError on bad input."""
    values = deepcopy(job.given())  # the plan shares no mapping with the caller's job
    request = Request(layers=(Layer(Origin.PYTHON, values),))
    return with_data(plan_request(request), request)


def with_data(plan: Plan, request: Request) -> Plan:
    """The plan with the lengths of the job's or the script's data set, if there is one."""
    if plan.estimate is None or request.stored_is_final or not (request.script or plan.spec.training.dataset):
        return plan
    from ckptlaunch.planning.plan_data import with_lengths

    return with_lengths(plan, request)


def plan_request(request: Request, *, without_gpus: str = ASSUMED_GPU) -> Plan:
    """Plans a request. `without_gpus` is the GPU type to assume if the job and this machine have none."""
    plan_for = partial(_plan_weighing_master_weights, without_gpus=without_gpus)
    return with_note_on_pins(plan_for(request), request, plan_for)


def _plan_weighing_master_weights(request: Request, without_gpus: str) -> Plan:
    if not _waives_master_weights(request):
        return _plan_from_stored(request, without_gpus)
    # Doing without master weights rules some strategies out, and those may be the only ones that fit.
    kept = replace(request, notes=(*request.notes, _MASTER_WEIGHTS_KEPT))
    kept = kept.with_values({"master_weights": None}, Origin.PLANNER)
    try:
        plan = _plan_from_stored(request, without_gpus)
    except InputError:
        if with_them := _plan_that_fits(kept, without_gpus):
            return with_them
        raise
    return plan if plan.fits else _plan_that_fits(kept, without_gpus) or plan


def _waives_master_weights(request: Request) -> bool:
    """Whether the job says that it can do without them, and leaves the way open."""
    values = request.values
    return values.get("master_weights") is False and "strategy" not in values and "backend" not in values


def _plan_that_fits(request: Request, without_gpus: str) -> Plan | None:
    try:
        plan = _plan_from_stored(request, without_gpus)
    except InputError:
        return None
    return plan if plan.fits and plan.spec.master_weights else None


def _plan_from_stored(request: Request, without_gpus: str) -> Plan:
    """Plans a request, and keeps the choices of the plan that it starts from wherever they still hold."""
    if objects_to_stored_choices(request):
        return _plan(_reopened(request), without_gpus)
    if not (request.changed_in_stored_plan and planners_choices(request.stored)):
        return _plan(request, without_gpus)
    # A stored plan's choices stay pins unless the change contradicts them, or gives them other tensors to fit.
    with contextlib.suppress(InputError):
        plan = _plan(request, without_gpus)
        if has_its_precision(request.stored, plan.spec):
            return plan
    return _plan(_reopened(request), without_gpus)


def _reopened(request: Request) -> Request:
    return replace(request, reopens_choices=True, notes=(*request.notes, _REOPENED))


def _plan(request: Request, without_gpus: str) -> Plan:
    planner = _Planner(request, without_gpus)
    resolution = planner.resolution
    if not (request.scripts_own_settings and not_understood(request, resolution.spec, planner.shape)):
        return planner.plan()
    from ckptlaunch.planning.careful import plan_carefully, takes_savings_away

    has_stored_choices = planners_choices(request.stored) and not request.reopens_choices
    if has_stored_choices and takes_savings_away(request, resolution.pins):
        return _plan(_reopened(request), without_gpus)
    with_shape = replace(request, shape=planner.shape)
    return plan_carefully(
        with_shape,
        resolution,
        plan=lambda pinned: _Planner(pinned, without_gpus).plan(),
        memory_of=lambda pinned: _Planner(pinned, without_gpus).memory(),
    )


def plan_without_estimate(request: Request, why: str, *, without_gpus: str = ASSUMED_GPU) -> Plan:
    """Plans a job whose model cannot be estimated: its pinned strategy, with nothing else switched on."""
    resolution = resolve(request, None, without_gpus=without_gpus)
    refuse_contradictions(resolution.spec, resolution.pins, None)
    refuse_what_the_script_forbids(request, resolution.spec)
    spec = placements(resolution.spec, resolution.pins, None, request.excluded)[0]
    spec = with_micro_batch(spec, resolution.pins, spec.layout.micro_batch)[0]
    origins = resolution.origins_for(spec)
    return Plan(
        spec=spec,
        origins=origins,
        estimate=None,
        reasons=reasons(resolution, spec, search=None),
        notes=(*request.script_changes, *request.notes, *resolution.notes),
        warnings=(f"Memory was not estimated: {why}", *loop_warnings(spec, resolution.pins)),
        not_understood=not_understood(request, spec, None),
    )


class _Planner:
    """Plans one request, and variants of it, with its models and this machine looked up once."""

    def __init__(self, request: Request, without_gpus: str) -> None:
        self.request = request
        self.without_gpus = without_gpus
        self.shape = request.shape or _named_model(request.values)
        variables = {**os.environ, **request.values.get("env", {})}
        self.find_devices = cache(partial(visible_devices, variables))
        self.resolution = self._resolve(request)
        self.shapes = find_shapes(self.resolution.spec.training, self.shape)
        self.vllm_reasons: dict[str, str] = {}
        self.asked = request  # with vLLM's choices still open
        if self.resolution.spec.training.generates and self.resolution.spec.training.vllm != "none":
            self._choose_for_vllm()

    def _choose_for_vllm(self) -> None:
        from ckptlaunch.planning import vllm_choices

        spec = self.resolution.spec
        self.request, self.vllm_reasons = vllm_choices.choose(
            self.asked,
            spec,
            self.shape,
            lambda option: self._search(self._resolve(option)).best(),
            is_careful=bool(not_understood(self.asked, spec, self.shape)),
        )
        self.resolution = self._resolve(self.request)

    def plan(self) -> Plan:
        request, resolution = self.request, self.resolution
        search = self._search(resolution)
        chosen = search.best()
        spec = chosen.spec
        origins = resolution.origins_for(spec)
        return Plan(
            spec=spec,
            origins=origins,
            estimate=Estimate(self.shapes, chosen.memory, chosen.speed),
            reasons=reasons(resolution, spec, search) | self.vllm_reasons,
            notes=(
                *request.script_changes,
                *request.notes,
                *resolution.notes,
                *self._notes(spec, search.pins),
                *_left_switched_off(chosen, resolution.pins),
            ),
            warnings=(
                *_warnings(Case(spec, origins, self.shape, chosen.memory)),
                *loop_warnings(spec, resolution.pins),
                *(
                    f"{choice} may not work: {each.what}."
                    for choice, each in overruled_objections(request, spec)
                ),
                *poor_saving_warning(chosen, self.shapes, self._best_lora),
            ),
            not_understood=not_understood(request, spec, self.shape),
            ruled_out=resolution.pins.ruled_out,
            alternatives=tuple(alternatives(search, chosen)) if chosen.memory.fits else (),
            gains=tuple(gains(chosen, self.shapes)),
            suggestions=self._suggestions(chosen),
        )

    def memory(self) -> Memory:
        return self._search(self.resolution).best().memory

    def _resolve(self, request: Request) -> Resolution:
        resolution = resolve(
            request, self.shape, without_gpus=self.without_gpus, find_devices=self.find_devices
        )
        refuse_contradictions(resolution.spec, resolution.pins, self.shape)
        refuse_what_the_script_forbids(request, resolution.spec)
        return resolution

    def _search(self, resolution: Resolution) -> Search:
        return Search(resolution.spec, resolution.pins, self.shapes, self.request.excluded)

    def _search_with_flags(self, change: Mapping[str, Any]) -> Search:
        return self._search(self._resolve(self._leanest_vllm().with_values(change, Origin.FLAG)))

    def _leanest_vllm(self) -> Request:
        """The request with a colocated vLLM's share open again, which makes it the least."""
        is_chosen = "vllm_memory" in self.vllm_reasons and not self.asked.keep_script_settings
        return self.request.with_values({"vllm_memory": None}, Origin.PLANNER) if is_chosen else self.request

    def _suggestions(self, chosen: Candidate) -> tuple[Suggestion, ...]:
        if chosen.memory.has_room:
            return ()
        return tuple(
            suggestions(self.resolution, self.request.values, chosen.spec, self.shape, self._any_with_room)
        )

    def _any_with_room(self, change: Mapping[str, Any]) -> Fitting | None:
        try:
            search = self._search_with_flags(change)
            if "host_memory" in change:
                found = min(search.with_room(), key=lambda spec: search.memory(spec).host_bytes, default=None)
            else:
                found = next(search.with_room(), None)
            return None if found is None else Fitting(found, search.memory(found), search.shapes)
        except InputError:
            return None

    def _best_lora(self) -> Candidate | None:
        try:
            best = self._search_with_flags(AS_LORA).best()
        except InputError:
            return None
        return best if best.memory.fits else None

    def _notes(self, spec: Spec, pins: Pins) -> Iterator[str]:
        yield from image_notes(spec.training, self.shape)
        if spec.training.generates and spec.training.vllm != "none":
            from ckptlaunch.planning.vllm_choices import holds_note

            yield holds_note(spec, self.shape)
        if self.shape.has_experts:
            yield "Tokens are taken to spread evenly over the experts."
        if pins.strategy is None and pins.backend is None and spec.layout.offload:
            yield from (
                f"{backend} was not considered: {why}." for backend, why in self.request.excluded.items()
            )


def _left_switched_off(chosen: Candidate, pins: Pins) -> Iterator[str]:
    """Says why a job that is short of room on its cards does not share its sequences between them."""
    why = pins.ruled_out.get("context_parallel")
    if why and wider_contexts(chosen.spec) and not chosen.memory.has_room_on_gpu:
        yield f"Context parallelism was not considered: {why}."


def _named_model(values: Mapping[str, Any]) -> ModelShape:
    if "model" not in values:
        raise InputError("No model is named. Give --model with a size such as 7b, a hub id or a folder.")
    return find_model(values["model"], values.get("revision", "main"), values.get("trust_remote_code", False))


def _warnings(case: Case) -> Iterator[str]:
    if problem := obstacle(case.spec, case.shape):
        yield f"As pinned, this may not work: {problem.what}."
    for rule in CAUTIONS:
        for problem in rule.find(case):
            yield f"{problem.what}. {problem.flag_fix}".rstrip()
