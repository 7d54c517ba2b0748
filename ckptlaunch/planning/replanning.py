"""Plan a job again, with what was found on its machine, or by its ranks before step 1."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ckptlaunch.job.job_files import StoredJob
from ckptlaunch.job.origin import Origin
from ckptlaunch.models.families import known_shape
from ckptlaunch.models.resolve import as_stored, shape_from_config
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.planning.kernel_choice import UNUSABLE_HERE
from ckptlaunch.planning.leaner import with_values
from ckptlaunch.planning.pins import SPLIT_KEYS
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.planner import plan_request
from ckptlaunch.planning.reformulations import FOUND_BY_THE_RANKS
from ckptlaunch.planning.request import Request
from ckptlaunch.planning.stored_plans import BY_THE_SEARCH, planners_choices
from ckptlaunch.spec.layout import REFORMULATION_KEYS, SEARCHED_KEYS


class Findings(NamedTuple):
    """What the ranks of one launch found. JSON can hold it."""

    in_force: dict[str, Any]  # the job keys that differ from the plan
    own_split_stood: bool
    not_understood: list[str]
    model_config: dict[str, Any] | None


def as_found(plan: Plan, findings: Findings) -> Plan:
    """The plan as it really ran. A split that stood is the script's own from here on."""
    origins = dict(plan.origins)
    if findings.own_split_stood:
        origins |= {key: Origin.SCRIPT for key in SPLIT_KEYS if not origins[key].is_named}
    not_understood = tuple(dict.fromkeys([*plan.not_understood, *findings.not_understood]))
    refused = dict.fromkeys(findings.in_force.keys() & REFORMULATION_KEYS, FOUND_BY_THE_RANKS)
    found = replace(
        plan, origins=origins, not_understood=not_understood, ruled_out={**plan.ruled_out, **refused}
    )
    return with_values(found, findings.in_force)


def plan_again(plan: Plan, findings: Findings, asked: Request, kept: Collection[str] = ()) -> Plan:
    """Searches again for the job that was found. The user's pins hold, and so do the choices in `kept`.

    `asked` is the request from which the first plan was made.
    """
    found = as_found(plan, findings)
    origins = dict(found.origins)
    for key in findings.in_force.keys() - {*SPLIT_KEYS}:
        if origins[key] is not Origin.FLAG:
            origins[key] = Origin.SCRIPT
    if found.spec.training.global_batch != plan.spec.training.global_batch:
        origins["global_batch"] = Origin.SCRIPT
    if found.estimate is None or not found.spec.training.uses_accelerate:  # nothing is ours to choose
        return replace(found, origins=origins)

    reopened = {key for key in SEARCHED_KEYS if origins[key] in BY_THE_SEARCH}
    values = found.job.given()
    if found.not_understood:
        # The script's own setup has proved too large, and what is not understood should get the most room.
        reopened |= {key for key in ("strategy", "offload") if origins[key] is Origin.SCRIPT_DEFAULT}
        if not (origins["activation_checkpointing"].is_demand or asked.keep_script_settings):
            reopened.discard("activation_checkpointing")
            values["activation_checkpointing"] = "full"
            origins["activation_checkpointing"] = Origin.PLANNER
    values = {key: value for key, value in values.items() if key in kept or key not in reopened}
    shape = found.shape
    if findings.model_config and known_shape("the model", findings.model_config):
        loaded = shape_from_config("the model", findings.model_config, "the loaded model")
        shape = as_stored(loaded, found.shape)
    return _searched(StoredJob(values, origins), shape, asked, found.not_understood)


def without_hub_kernels(plan: Plan, asked: Request) -> Plan:
    """The plan for plain layers, which need more memory."""
    plain = replace(
        with_values(plan, {"kernels": "none"}),
        origins={**plan.origins, "kernels": Origin.MACHINE},
        reasons={**plan.reasons, "kernels": UNUSABLE_HERE},
    )
    # Other nodes may have the kernels and keep this layout, and a stored plan may have checkpoints in it.
    is_shared = plan.spec.machine.nodes > 1 or planners_choices(asked.stored)
    if is_shared and plain.memory and plain.memory.has_room:
        return plain
    return _searched_again(plain, asked)


def with_allocator_variables(plan: Plan, variables: Mapping[str, str], asked: Request) -> Plan:
    """Searches again with these in the job's `env`, and with the headroom that they call for."""
    plan = with_values(plan, {"env": {**plan.spec.overrides.env, **variables}})
    return _searched_again(plan, asked, ["headroom"] if plan.origins["headroom"].is_ours else [])


def _searched_again(plan: Plan, asked: Request, also_reopened: Collection[str] = ()) -> Plan:
    if plan.estimate is None:
        return plan
    reopened = set(also_reopened)
    if plan.spec.training.uses_accelerate and not plan.not_understood:  # else the script's own setup stands
        reopened |= {key for key in SEARCHED_KEYS if plan.origins[key] in BY_THE_SEARCH}
    values = {key: value for key, value in plan.job.given().items() if key not in reopened}
    again = _searched(StoredJob(values, dict(plan.origins)), plan.shape, asked, plan.not_understood)
    return replace(again, reading=plan.reading, notes=tuple(dict.fromkeys((*plan.notes, *again.notes))))


def _searched(
    job: StoredJob, shape: ModelShape | None, asked: Request, not_understood: tuple[str, ...]
) -> Plan:
    request = Request(
        stored=job,
        stored_is_final=True,
        script=asked.script,
        shape=shape,
        excluded=asked.excluded,
        found_unknown=not_understood,
    )
    return replace(plan_request(request), not_understood=not_understood)
