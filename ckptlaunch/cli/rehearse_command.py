"""`ckptlaunch rehearse`"""

import json
from dataclasses import replace
from typing import Any

import click
import yaml

from ckptlaunch.cli.job_request import Asked, described, plan_described, progress, read_request
from ckptlaunch.cli.options import JobCommand
from ckptlaunch.cli.report import show_plan
from ckptlaunch.cli.screen import Screen
from ckptlaunch.cli.trace_report import show_trace
from ckptlaunch.common.errors import InputError
from ckptlaunch.common.secrets import public_variables
from ckptlaunch.common.writing import write_atomically
from ckptlaunch.job.job_files import DEFAULT_JOB_FILE
from ckptlaunch.job.schema import changed
from ckptlaunch.launch.script_flags import script_words
from ckptlaunch.planning.defaults import ASSUMED_GPU
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.request import ASKED_FOR, SCRIPT
from ckptlaunch.rehearsal.child_process import Limits, Rehearsed, read_limits, rehearse_script
from ckptlaunch.rehearsal.comparison import NO_EXTRAS, SCRIPTS_OWN, Comparison, compare, traceable

_CHOICES = ("strategy", "micro_batch", "activation_checkpointing", "offload", "sync_each_batch")


@click.command(cls=JobCommand, short_help="Run your script without weights or GPUs, and trace its memory.")
@click.option("--json", "as_json", is_flag=True, help="Print the plan as JSON, with the traced figures.")
@click.option(
    "--save", is_flag=True, help="Write the job to ./ckptlaunch.yaml, so that `run` need not discover it."
)
@click.option("--overwrite", is_flag=True, help="Let --save replace that file.")
@click.option(
    "--memory-limit", metavar="SIZE", help="Host memory for the rehearsal. [8GiB, or half of the RAM]"
)
@click.option("--time-limit", metavar="SECONDS", help="Time for each run of the script. [600]")
@click.argument("script", nargs=-1, type=click.UNPROCESSED, metavar="SCRIPT ARGS...")
def rehearse(
    as_json: bool,
    save: bool,
    overwrite: bool,
    memory_limit: str | None,
    time_limit: str | None,
    script: tuple[str, ...],
    **options: Any,
) -> None:
    """Run SCRIPT for two steps as rank 0, with no weights and no GPU, and say whether it fits.

    Its set-up code really runs. It saves, reports and uploads nothing.

    \b
      ckptlaunch rehearse --gpus 64 --gpu-type h100-80gb train.py
      ckptlaunch rehearse --save train.py --my-own-flag 3
    """
    if not script:
        raise InputError(
            "No script is named. Add it after the options, as in `ckptlaunch rehearse train.py`."
        )
    if save and DEFAULT_JOB_FILE.exists() and not overwrite:
        raise InputError(f"{DEFAULT_JOB_FILE} exists already. Pass --overwrite, or leave out --save.")
    limits, request = read_limits(memory_limit, time_limit), read_request(options, script)
    assert request.script is not None
    if not request.script.shows_training:
        raise InputError(
            f"{' '.join(request.script.command)} shows no Trainer, Accelerator or from_pretrained, so there is "
            "nothing to rehearse. Name the script that trains."
        )
    if save or request.undescribed():
        request = described(request, ASSUMED_GPU, limits=limits, trace=False)

    plan = plan_described(request, ASSUMED_GPU)
    rehearsed, result = _traced(request, plan, limits)
    if result.extras != {key: getattr(plan.job, key) for key in NO_EXTRAS}:
        sources = {**request.sources, **dict.fromkeys(result.extras, SCRIPT)}
        request = replace(request, job=changed(request.job, **result.extras), sources=sources)
        first, plan = plan.job, plan_described(request, ASSUMED_GPU)
        if any(getattr(first, key) != getattr(plan.job, key) for key in _CHOICES):
            progress("the script holds more than the formula knew, which changes the plan")
            rehearsed, result = _traced(request, plan, limits)
        else:
            result = compare(plan, rehearsed)

    assert rehearsed.trace is not None
    if as_json:
        click.echo(
            json.dumps(result.plan.to_dict() | {"rehearsal": _as_json(rehearsed.trace, result)}, indent=2)
        )
    else:
        show_plan(screen := Screen(), result.plan)
        show_trace(screen, rehearsed.trace, result)
    if save:
        _save(request, plan)
    raise SystemExit(int(result.plan.fits is False))


def _traced(request: Asked, plan: Plan, limits: Limits) -> tuple[Rehearsed, Comparison]:
    assert request.script is not None
    nearest = traceable(plan)
    progress(f"rehearsing as rank 0 of {plan.job.gpus}, under {nearest.job.strategy}")
    steps = 3 if nearest.job.strategy == "ddp" else 2  # DDP rebuilds its buckets in the second
    words = script_words(request.script, nearest)
    rehearsed = rehearse_script(nearest, words, planned=True, steps=steps, limits=limits, say=progress)
    if rehearsed.failure or rehearsed.trace is None:
        job = plan.job
        way_on = (
            "\n\n`ckptlaunch run` needs no rehearsal when the job is described. Give it\n"
            f"  --model {job.model} --mode {job.mode} --seq-len {job.seq_len}"
        )
        if rehearsed.failure in ("script", "exit", "library"):  # a real run may well fail the same way
            way_on = ""
        raise InputError(rehearsed.why_not() + way_on)
    return rehearsed, compare(plan, rehearsed)


def _as_json(trace: dict[str, Any], result: Comparison) -> dict[str, Any]:
    return {
        "traced_bytes": trace["peak"],
        "formula_bytes": result.formula_bytes,
        "stand_ins": {key: {"traced": traced, "job": own} for key, (traced, own) in result.stand_ins.items()},
        "timeline": [{"bytes": size, "phase": phase} for size, phase in trace["timeline"]],
        "largest_tensors": trace["largest"],
    }


def _save(request: Asked, plan: Plan) -> None:
    """What was asked for and what the script showed. The planner's choices stay open."""
    kept = {key for key, source in request.sources.items() if source in (*ASKED_FOR, SCRIPT)}
    job = {
        key: value for key, value in request.job.to_dict().items() if key in kept and value not in (None, [])
    }
    job = {key: value for key, value in job.items() if value or key not in NO_EXTRAS}
    if request.sources.get("offload") in ASKED_FOR:
        job["offload"] = list(request.job.offload)
    if request.shape is not None and request.shape.origin.startswith(SCRIPTS_OWN):
        del job["model"]
        progress("no name describes the script's model, so later runs will still discover it")
    if "env" in job:
        job["env"] = public_variables(job["env"])
    assert request.script is not None
    if request.script.computes_batch and "grad_accum" not in job:
        job["global_batch"] = plan.job.global_batch  # otherwise it follows from the script, for any GPUs
    heading = (
        "# Written by `ckptlaunch rehearse --save`. Save it again when the script or its arguments change.\n"
    )
    try:
        write_atomically(DEFAULT_JOB_FILE, heading + yaml.safe_dump(job, sort_keys=False, allow_unicode=True))
    except OSError as error:
        raise InputError(f"Cannot write {DEFAULT_JOB_FILE}: {error.strerror}. Leave out --save.") from None
    progress(f"saved the job as {DEFAULT_JOB_FILE}")
