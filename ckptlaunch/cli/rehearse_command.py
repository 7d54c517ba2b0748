"""`ckptlaunch rehearse`"""

from typing import Any

import click
import yaml

from ckptlaunch.cli.job_request import progress, read_request, with_words
from ckptlaunch.cli.options import JobCommand
from ckptlaunch.cli.recipe_files import refuse_other_trainers
from ckptlaunch.cli.report import show_plan
from ckptlaunch.cli.screen import Screen
from ckptlaunch.cli.trace_report import show_trace
from ckptlaunch.common.errors import InputError
from ckptlaunch.common.secrets.hiding_streams import print_json
from ckptlaunch.common.writing import write_atomically
from ckptlaunch.job.job_files import DEFAULT_JOB_FILE
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.schema import KEYS, json_values
from ckptlaunch.job.withholding import withhold_secrets
from ckptlaunch.libraries.script import Script
from ckptlaunch.planning.machine_defaults import ASSUMED_GPU
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.request import Request
from ckptlaunch.rehearsal.comparison import NO_EXTRAS, SCRIPTS_OWN
from ckptlaunch.rehearsal.discovery import discovered
from ckptlaunch.rehearsal.limits import read_limits
from ckptlaunch.rehearsal.script_planning import needs_discovery
from ckptlaunch.rehearsal.tracing import TracedPlan, plan_and_trace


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
@click.argument("script", nargs=-1, type=click.UNPROCESSED, metavar="COMMAND...")
def rehearse(
    as_json: bool,
    save: bool,
    overwrite: bool,
    memory_limit: str | None,
    time_limit: str | None,
    script: tuple[str, ...],
    **options: Any,
) -> None:
    """Run the script of COMMAND for two steps as rank 0, with no weights and no GPU, and say whether it fits.

    Its set-up code really runs. It reports and uploads nothing, and its changes to files are thrown away.

    \b
      ckptlaunch rehearse --gpus 64 --gpu-type h100-80gb train.py
      ckptlaunch rehearse --save train.py --my-own-flag 3
      ckptlaunch rehearse torchrun --nproc_per_node 8 train.py
    """
    refuse_other_trainers(options, script)
    if not script:
        raise InputError(
            "No script is named. Add it after the options, as in `ckptlaunch rehearse train.py`."
        )
    if save and DEFAULT_JOB_FILE.exists() and not overwrite:
        raise InputError(f"{DEFAULT_JOB_FILE} exists already. Pass --overwrite, or leave out --save.")
    limits = read_limits(memory_limit, time_limit, may_be_unprotected=True)
    request = with_words(read_request(options), script).request
    own_script = request.named_script
    if not own_script.shows_training:
        raise InputError(
            f"{' '.join(own_script.command)} shows no Trainer, Accelerator or from_pretrained, so there is "
            "nothing to rehearse. Name the script that trains."
        )
    if save or needs_discovery(request):
        request = discovered(request, own_script, ASSUMED_GPU, limits, progress, trace=False)

    traced = plan_and_trace(request, own_script, limits, progress)
    plan = traced.comparison.plan
    if as_json:
        print_json(plan.to_dict() | {"rehearsal": _rehearsal_json(traced)})
    else:
        screen = Screen()
        show_plan(screen, plan)
        show_trace(screen, traced.trace, traced.comparison)
    if save:
        _save(traced.request, own_script, traced.plan)
    raise SystemExit(1 if plan.fits is False else 0)


def _rehearsal_json(traced: TracedPlan) -> dict[str, Any]:
    trace, comparison = traced.trace, traced.comparison
    return {
        "containment": traced.containment,
        "traced_bytes": trace["peak"],
        "formula_bytes": comparison.formula_bytes,
        "stand_ins": {key: stand_in._asdict() for key, stand_in in comparison.stand_ins.items()},
        "timeline": [{"bytes": size, "phase": phase} for size, phase in trace["timeline"]],
        "largest_tensors": trace["largest"],
    }


def _is_worth_saving(key: str, value: Any, origin: Origin) -> bool:
    if key == "offload" and origin.is_demand:
        return True  # an empty one forbids it
    says_nothing = value == () or (key in NO_EXTRAS and value == 0)
    return (origin.is_demand or origin is Origin.SCRIPT) and not says_nothing


def _save(request: Request, script: Script, plan: Plan) -> None:
    """Writes what was asked for and what the script showed. The planner's choices stay open."""
    values = {key: request.values[key] for key in KEYS if key in request.values}
    job = json_values(
        {key: value for key, value in values.items() if _is_worth_saving(key, value, request.origins[key])}
    )
    if request.shape is not None and request.shape.origin.startswith(SCRIPTS_OWN):
        del job["model"]
        progress("no name describes the script's model, so later runs will still discover it")
    job = withhold_secrets(job).job
    if script.computes_batch and "grad_accum" not in job:
        # Otherwise it follows from the script, for any number of GPUs.
        job["global_batch"] = plan.spec.training.global_batch
    heading = (
        "# Written by `ckptlaunch rehearse --save`. Save it again when the script or its arguments change.\n"
    )
    try:
        write_atomically(DEFAULT_JOB_FILE, heading + yaml.safe_dump(job, sort_keys=False, allow_unicode=True))
    except OSError as error:
        raise InputError(f"Cannot write {DEFAULT_JOB_FILE}: {error.strerror}. Leave out --save.") from None
    progress(f"saved the job as {DEFAULT_JOB_FILE}")
