"""Plan a script's job and trace it, planning again if the trace shows more than the formula knew."""

from dataclasses import replace
from typing import NamedTuple

from ckptlaunch.common.errors import InputError
from ckptlaunch.job.origin import Origin
from ckptlaunch.launch.script_flags import script_words
from ckptlaunch.libraries.script import Script
from ckptlaunch.planning.machine_defaults import ASSUMED_GPU
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.request import Request
from ckptlaunch.rehearsal.child_process import Rehearsed, Say, Trace, rehearse_plan
from ckptlaunch.rehearsal.comparison import Comparison, compare, traceable
from ckptlaunch.rehearsal.discovery import with_true_length
from ckptlaunch.rehearsal.limits import Limits
from ckptlaunch.rehearsal.script_planning import plan_as_described


class TracedPlan(NamedTuple):
    request: Request  # with what the trace has shown
    plan: Plan  # for that request, by the formula
    trace: Trace
    comparison: Comparison
    containment: str | None


def plan_and_trace(request: Request, script: Script, limits: Limits, say: Say) -> TracedPlan:
    plan = plan_as_described(request, ASSUMED_GPU)
    rehearsed, trace = _trace(plan, script, limits, say)
    comparison = compare(plan, rehearsed, trace)
    traced = plan.spec
    request = with_true_length(request, rehearsed.longest_sample)
    request = replace(
        request, found_unknown=tuple(dict.fromkeys((*request.found_unknown, *rehearsed.unknown)))
    )
    if any(size != getattr(traced.training, key) for key, size in comparison.extras.items()):
        request = request.with_values(comparison.extras, Origin.SCRIPT)
    plan = plan_as_described(request, ASSUMED_GPU)
    if plan.spec.layout != traced.layout:
        say("the script needs more memory than the first plan counted, which changes the plan")
        rehearsed, trace = _trace(plan, script, limits, say)
    return TracedPlan(request, plan, trace, compare(plan, rehearsed, trace), rehearsed.containment)


def _trace(plan: Plan, script: Script, limits: Limits, say: Say) -> tuple[Rehearsed, Trace]:
    nearest = traceable(plan)
    strategy = nearest.spec.layout.strategy
    say(f"rehearsing as rank 0 of {plan.spec.machine.gpus}, under {strategy.name}")
    steps = 3 if strategy.uses_ddp else 2  # DDP rebuilds its buckets in the second
    words = script_words(script, nearest.spec, nearest.origins, nearest.shape)
    packages = plan.shape.kernels_that_run(from_hub=plan.spec.relies_on_hub_kernels) if plan.shape else ()
    rehearsed = rehearse_plan(nearest, words, steps=steps, kernel_packages=packages, limits=limits, say=say)
    if rehearsed.trace is not None and not rehearsed.failure:
        return rehearsed, rehearsed.trace
    if rehearsed.failure in ("script", "exit", "empty", "library"):  # a real run may well fail the same way
        raise InputError(rehearsed.why_not())
    training = plan.spec.training
    raise InputError(
        f"{rehearsed.why_not()}\n\n`ckptlaunch run` needs no rehearsal when the job is described. Give it\n"
        f"  --model {training.model} --mode {training.mode} --seq-len {training.seq_len}"
    )
