"""Try on a card what only a card can show, before the ranks start, and plan without what fails."""

import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.secrets import hide
from ckptlaunch.job.origin import Origin
from ckptlaunch.launch.command import launch_variables
from ckptlaunch.launch.nodes import Node
from ckptlaunch.libraries.variables import expandable_segments, without_expandable_segments
from ckptlaunch.libraries.versions import installed
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.replanning import with_allocator_variables, without_hub_kernels
from ckptlaunch.planning.request import Request
from ckptlaunch.planning.training_defaults import HEADROOM_WITH_FIXED_SEGMENTS

TRIAL_SECONDS = 120
_LONGEST_ERROR = 200
_USUAL_MODEL_TYPE = "llama"  # it has each kind of layer that most models have a kernel for


def plan_for_these_gpus(plan: Plan, request: Request, node: Node, say: Callable[[str], None]) -> Plan:
    """Returns the plan, or one that does without expandable segments or hub kernels where they fail here."""
    if plan.spec.machine.on_cpu:
        return plan
    variables = _ranks_variables(plan, node)
    if not expandable_segments(variables):
        was_made_elsewhere = plan.spec.machine.headroom < HEADROOM_WITH_FIXED_SEGMENTS
        if was_made_elsewhere and plan.origins["headroom"].is_ours:
            plan = with_allocator_variables(plan, {}, request)
    elif error := _failure_of("allocate", variables=variables):
        turned_off = without_expandable_segments(variables)
        if _failure_of("allocate", variables=variables | turned_off):
            return plan  # torch cannot use the card at all, which the ranks report with its cause
        plan = with_allocator_variables(plan, turned_off, request)
        plan = _noting(plan, f"Expandable segments are turned off, as this machine refuses them ({error}).")
    if plan.spec.training.kernels == "hub":
        plan = _with_hub_kernels_fetched(plan, request, node, say)
    return plan


def _with_hub_kernels_fetched(plan: Plan, request: Request, node: Node, say: Callable[[str], None]) -> Plan:
    if "transformers" not in installed():
        return without_hub_kernels(plan, request)
    say("fetching and trying the hub kernels; --kernels none skips this")
    shapes = plan.estimate.shapes if plan.estimate else None
    models = [shapes.trained, *shapes.frozen.values()] if shapes else []
    model_types = [model.model_type for model in models] or [_USUAL_MODEL_TYPE]
    error = _failure_of("kernels", *model_types, variables=_ranks_variables(plan, node))
    if error is None:
        return plan
    if plan.origins["kernels"] in (Origin.FLAG, Origin.JOB_FILE):
        raise InputError(
            f"The job asks for hub kernels, and they cannot be used here ({error}). Fix that, or use --kernels none."
        )
    return _noting(
        without_hub_kernels(plan, request), f"Hub kernels are turned off, as their trial failed ({error})."
    )


def _noting(plan: Plan, note: str) -> Plan:
    return replace(plan, notes=(*plan.notes, note))


def _ranks_variables(plan: Plan, node: Node) -> dict[str, str]:
    return {**os.environ, **{name: value for name, (value, _) in launch_variables(plan.spec, node).items()}}


def _failure_of(*trial: str, variables: Mapping[str, str]) -> str | None:
    """Runs a trial of `trial_process`, and returns what went wrong, if anything did."""
    try:
        done = subprocess.run(
            [sys.executable, "-m", "ckptlaunch.launch.trial_process", *trial],
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TRIAL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"it took over {TRIAL_SECONDS} s"
    if done.returncode == 0:
        return None
    *_, last_line = ["", *done.stdout.splitlines()]
    return hide(last_line)[:_LONGEST_ERROR].rstrip(". ") or f"exit code {done.returncode}"
