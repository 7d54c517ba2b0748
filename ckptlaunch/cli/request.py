"""From a command's options and script to a request, and from that to a plan."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckptlaunch.job import InputError
from ckptlaunch.job.files import DEFAULT_JOB_FILE, read_job_file, read_plan, read_preset
from ckptlaunch.job.schema import KEYS, changed, flag, parse_value
from ckptlaunch.libraries.arguments import switch
from ckptlaunch.models.errors import CannotEstimateError
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.planner import plan_request, plan_without_estimate
from ckptlaunch.planning.request import DEFAULT, Request, combine


def read_request(options: Mapping[str, Any], script_words: Sequence[str] = ()) -> Request:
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
    return combine(flags, job_file, preset, script, keep_script_settings=options["keep_script_settings"])


def plan_for(request: Request, without_gpus: str = "a100-80gb") -> Plan:
    """A script whose model cannot be estimated still gets a plan, when its strategy is pinned."""
    if request.script is None:
        return plan_request(request, without_gpus=without_gpus)
    try:
        if switch(request.script.settings(), "use_vllm"):
            raise CannotEstimateError("vLLM shares the GPUs with training, and its memory is its own to set.")
        if missing := request.undescribed():
            message = (
                f"The script's {', '.join(missing)} cannot be read from its arguments. Give "
                f"{', '.join(map(flag, missing))}."
            )
            raise (CannotEstimateError if "model" in missing else InputError)(message)
        return plan_request(request, without_gpus=without_gpus)
    except CannotEstimateError as error:
        if request.job.strategy is None:
            raise InputError(f"{error} To launch with no estimate, pin --strategy.") from None
        if request.job.mode is None:
            request = replace(
                request, job=changed(request.job, mode="full"), sources={**request.sources, "mode": DEFAULT}
            )
        return plan_without_estimate(request, str(error), without_gpus=without_gpus)
