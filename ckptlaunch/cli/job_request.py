"""From a command's options and script to a request, and from that to a plan."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from ckptlaunch.common.errors import CannotEstimateError, InputError
from ckptlaunch.job.job_files import DEFAULT_JOB_FILE, read_job_file, read_plan, read_preset
from ckptlaunch.job.schema import KEYS, changed, flag, parse_value
from ckptlaunch.libraries.arguments import switch
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.planning.defaults import ASSUMED_GPU
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.planner import plan_request, plan_without_estimate
from ckptlaunch.planning.request import DEFAULT, JOB_FILE, Request, combine

if TYPE_CHECKING:
    from ckptlaunch.rehearsal.child_process import Limits


@dataclass(frozen=True, kw_only=True)
class Asked(Request):
    """A request that can be put together again, once running its script has shown more."""

    combine: Callable[..., Request]
    shape: ModelShape | None = None  # of the model that the script was seen to load


def read_request(options: Mapping[str, Any], script_words: Sequence[str] = ()) -> Asked:
    flags = {name: parse_value(name, options[name]) for name in KEYS if options.get(name) is not None}
    if options["job"] and options["plan"]:
        raise InputError("--job and --plan each name the whole job. Give one of them.")
    preset = read_preset(options["preset"]) if options["preset"] else {}
    if options["plan"]:
        job_file, assumed = read_plan(options["plan"])
        if script_words:  # what the plan only assumed must not contradict a script
            preset |= {key: job_file.pop(key) for key in assumed}
    elif options["job"] or DEFAULT_JOB_FILE.exists():
        job_file = read_job_file(options["job"] or DEFAULT_JOB_FILE)
    else:
        job_file = {}
    script = None
    if script_words:
        from ckptlaunch.libraries.script import read_script

        script = read_script(script_words)
    again = partial(
        combine, flags, job_file, preset, script, keep_script_settings=options["keep_script_settings"]
    )
    request = again()
    if (
        script
        and script.computes_batch
        and JOB_FILE in map(request.sources.get, ("global_batch", "grad_accum"))
    ):
        request = replace(request, samples_a_rank=None)  # only partly readable; the ranks check the real one
    return Asked(**vars(request), combine=again)


def progress(message: str) -> None:
    click.echo(f"ckptlaunch: {message}", err=True)


def described(
    request: Asked, without_gpus: str, *, limits: "Limits | None" = None, trace: bool = True
) -> Asked:
    """The request with what a run of its script, without weights, shows of the job."""
    from ckptlaunch.rehearsal.child_process import read_limits
    from ckptlaunch.rehearsal.discovery import discover

    progress("reading the job from the script, which runs without weights")
    found = discover(request, without_gpus, limits or read_limits(), progress, trace=trace)
    before, after = request.combine(), request.combine(observed=found.keys)
    # A command may have adjusted the request since it was read.
    adjusted = [
        key
        for key, source in request.sources.items()
        if (source, getattr(request.job, key)) != (before.sources.get(key), getattr(before.job, key))
    ]
    return replace(
        request,
        job=changed(after.job, **{key: getattr(request.job, key) for key in adjusted}),
        sources={**after.sources, **{key: request.sources[key] for key in adjusted}},
        changes=(*after.changes, *found.notes),
        samples_a_rank=after.samples_a_rank,
        shape=found.shape,
    )


def plan_for(request: Request, without_gpus: str = ASSUMED_GPU) -> Plan:
    """A script that nothing describes is run without weights first, to discover its job."""
    script, also_tried = request.script, ""
    if (
        isinstance(request, Asked)
        and script is not None
        and script.shows_training
        and request.undescribed()
        and not switch(script.settings(), "use_vllm")
    ):
        from ckptlaunch.rehearsal.discovery import NotDiscoveredError

        try:
            request = described(request, without_gpus)
        except (NotDiscoveredError, CannotEstimateError) as error:
            progress(f"the job was not discovered. {error}\n")
            also_tried = ", or from running it"
    return plan_described(request, without_gpus, also_tried)


def plan_described(request: Request, without_gpus: str, also_tried: str = "") -> Plan:
    """A script whose model cannot be estimated still gets a plan, when its strategy is pinned."""
    if request.script is None:
        return plan_request(request, without_gpus=without_gpus)
    try:
        if switch(request.script.settings(), "use_vllm"):
            raise CannotEstimateError("vLLM shares the GPUs with training, and its memory is its own to set.")
        if missing := request.undescribed():
            message = (
                f"The script's {', '.join(missing)} cannot be read from its arguments{also_tried}. Give "
                f"{', '.join(map(flag, missing))}."
            )
            raise (CannotEstimateError if "model" in missing else InputError)(message)
        shape = request.shape if isinstance(request, Asked) else None
        return plan_request(request, without_gpus=without_gpus, shape=shape)
    except CannotEstimateError as error:
        if request.job.strategy is None:
            raise InputError(f"{error} To launch with no estimate, pin --strategy.") from None
        if request.job.mode is None:
            request = replace(
                request, job=changed(request.job, mode="full"), sources={**request.sources, "mode": DEFAULT}
            )
        return plan_without_estimate(request, str(error), without_gpus=without_gpus)
