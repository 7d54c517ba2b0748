"""Plan a job again, with what its ranks found before step 1."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from ckptlaunch.job.job_files import StoredJob
from ckptlaunch.job.origin import Origin
from ckptlaunch.models.families import known_shape
from ckptlaunch.models.resolve import shape_from_config
from ckptlaunch.planning.leaner import with_values
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.planner import plan_request
from ckptlaunch.planning.request import Request
from ckptlaunch.spec.layout import SEARCHED_KEYS

_SPLIT = ("micro_batch", "grad_accum")
_USERS_OWN = (Origin.FLAG, Origin.JOB_FILE)
_CHOSEN_AGAIN = (Origin.PLANNER, Origin.STORED_PLAN)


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
        origins |= {key: Origin.SCRIPT for key in _SPLIT if origins[key] not in _USERS_OWN}
    not_understood = tuple(dict.fromkeys([*plan.not_understood, *findings.not_understood]))
    return with_values(replace(plan, origins=origins, not_understood=not_understood), findings.in_force)


def plan_again(plan: Plan, findings: Findings, asked: Request, kept: Collection[str] = ()) -> Plan:
    """Searches again for the job that was found. The user's pins hold, and so do the choices in `kept`.

    `asked` is the request from which the first plan was made.
    """
    found = as_found(plan, findings)
    origins = dict(found.origins)
    for key in findings.in_force.keys() - {*_SPLIT}:
        if origins[key] is not Origin.FLAG:
            origins[key] = Origin.SCRIPT
    if found.spec.training.global_batch != plan.spec.training.global_batch:
        origins["global_batch"] = Origin.SCRIPT
    if found.estimate is None or not found.spec.training.uses_accelerate:  # nothing is ours to choose
        return replace(found, origins=origins)

    reopened = {key for key in SEARCHED_KEYS if origins[key] in _CHOSEN_AGAIN}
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
        shape = shape_from_config("the model", findings.model_config, "the loaded model")
    request = Request(
        stored=StoredJob(values, origins),
        stored_is_final=True,
        script=asked.script,
        shape=shape,
        excluded=asked.excluded,
    )
    return replace(plan_request(request), not_understood=found.not_understood)
