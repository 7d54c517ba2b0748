"""`ckptlaunch run`"""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from ckptlaunch.check import run_findings
from ckptlaunch.cli.check_command import show_findings
from ckptlaunch.cli.job_request import Asked, plan_for, progress, read_request, with_words
from ckptlaunch.cli.outcome import show_outcome
from ckptlaunch.cli.recipe_files import refuse_other_trainers
from ckptlaunch.cli.report import show_plan
from ckptlaunch.cli.screen import Screen
from ckptlaunch.cli.slurm_options import SlurmCommand, for_slurm, wants_slurm
from ckptlaunch.common.errors import InputError
from ckptlaunch.common.secrets.hiding_streams import print_command
from ckptlaunch.common.secrets.shell_references import assignment
from ckptlaunch.job.job_files import read_plan
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.schema import KEYS, flag
from ckptlaunch.job.strategies import Backend
from ckptlaunch.launch.command import launch_variables, refuse_missing_variables, typed_command
from ckptlaunch.launch.folder import edited_files, new_run_folder, write_folder
from ckptlaunch.launch.nodes import JOIN_SECONDS, find_node
from ckptlaunch.launch.preflight import preflight
from ckptlaunch.launch.requirements import missing_libraries
from ckptlaunch.launch.run import Run
from ckptlaunch.launch.script_flags import script_words
from ckptlaunch.launch.submit import sbatch_command, submit
from ckptlaunch.libraries.script import Script
from ckptlaunch.libraries.versions import installed
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.request import Request
from ckptlaunch.render.sbatch import render_slurm_files
from ckptlaunch.render.script_duties import loop_must_set


@click.command(cls=SlurmCommand, short_help="Plan, then launch your script through accelerate.")
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The folder for the configs, the log and the record. [ckptlaunch-runs/...]",
)
@click.option("--overwrite", is_flag=True, help="Replace files in --out that you have edited.")
@click.option("--dry-run", is_flag=True, help="Write the configs and print the command, but do not launch.")
@click.option("--ignore-fit", is_flag=True, help="Launch even if the plan does not fit.")
@click.option("--ignore-check", is_flag=True, help="Launch even if `check`'s rules find an error.")
@click.option(
    "--retries",
    type=click.IntRange(0, 100),
    metavar="N",
    help="After a GPU runs out of memory, resume with a leaner plan. [once, in the first steps]",
)
@click.option("--resume", is_flag=True, help="Go on from the last checkpoint in --out, and save on SIGTERM.")
@click.option(
    "--node-rank",
    "--machine-rank",
    type=click.IntRange(0),
    metavar="N",
    help="This node's number, counted from 0.",
)
@click.option(
    "--main-address", "--main-process-ip", "--master-addr", metavar="HOST", help="Node 0's address."
)
@click.option(
    "--main-port",
    "--main-process-port",
    "--master-port",
    type=click.IntRange(1, 65535),
    metavar="N",
    help="Node 0's port. [29500]",
)
@click.option(
    "--join-timeout",
    type=click.IntRange(1),
    default=JOIN_SECONDS,
    metavar="SECONDS",
    help=f"How long nodes wait for each other. [{JOIN_SECONDS}]",
)
@click.option("--as-planned", is_flag=True, hidden=True)  # job.sbatch passes it
@click.argument("script", nargs=-1, type=click.UNPROCESSED, metavar="COMMAND...")
def run(script: tuple[str, ...], **options: Any) -> None:
    """Plan, then launch COMMAND through accelerate.

    COMMAND is a script with its arguments, or the command that you already have: python, trl, torchrun,
    accelerate launch or deepspeed. A launcher's flags and config files are pins.

    \b
      ckptlaunch run train.py          # the job is in ./ckptlaunch.yaml
      ckptlaunch run --model Qwen/Qwen3-8B --mode lora --seq-len 4096 train.py
      ckptlaunch run --preset llama-3.1-8b-qlora-1x24gb -m trl.scripts.sft ...
      ckptlaunch run accelerate launch --config_file fsdp.yaml train.py
      ckptlaunch run --slurm --gpu-type h100-80gb --gpus 16 --retries 2 train.py
    """
    refuse_other_trainers(options, script)
    if not script:
        raise InputError("No script is named. Add it after the options, as in `ckptlaunch run train.py`.")
    asked = _asked(options, script)
    _refuse_what_would_be_lost(asked)
    options |= {name: value for name, value in asked.meeting.items() if options[name] is None}
    request = _for_this_installation(asked.request, options)
    own_script = request.named_script
    plan = plan_for(request, without_gpus="cpu", will_run=True)
    may_set_them_later = wants_slurm(options) and plan.spec.overrides.slurm["setup"]
    if not (options["dry_run"] or may_set_them_later):
        refuse_missing_variables(plan.spec)
    start = _submit if wants_slurm(options) else partial(_launch, request)
    raise SystemExit(start(Screen(stderr=not options["dry_run"]), plan, own_script, options))


def _asked(options: Mapping[str, Any], words: Sequence[str]) -> Asked:
    if options["resume"] and not options["out"]:
        raise InputError("--resume goes on with the run in a folder. Name it with --out.")
    if options["resume"] and wants_slurm(options):
        raise InputError("A submitted job resumes by itself when it is requeued. Drop --resume.")
    if options["as_planned"] and options["plan"] and all(options[key] is None for key in KEYS):
        return with_words(Request(stored=read_plan(options["plan"]), stored_is_final=True), words)
    return with_words(read_request(options), words)


def _refuse_what_would_be_lost(asked: Asked) -> None:
    understood = asked.request.values.get("understood", ())
    if lost := {name: why for name, why in asked.unapplied.items() if name not in understood}:
        raise InputError(
            "\n".join(lost.values())
            + f"\nChange the command, or pass --understood={','.join((*understood, *lost))} to launch all the same."
        )


def _for_this_installation(request: Request, options: Mapping[str, Any]) -> Request:
    """The request for the libraries that are installed to run it."""
    excluded = {}
    if "deepspeed" not in installed():
        excluded[Backend.DEEPSPEED] = "it is not installed (`pip install deepspeed`)"
    request = replace(request, excluded=excluded)
    request = request.with_values({"versions": {}}, Origin.MACHINE)  # a plan or a preset may name others
    return for_slurm(request, options) if wants_slurm(options) else request


def _present(
    screen: Screen, plan: Plan, script: Script, warnings: Sequence[str], options: Mapping[str, Any]
) -> None:
    """Shows the plan, and exits if it is not to be launched."""
    show_plan(screen, plan)
    if plan.spec.training.is_own_loop and plan.spec.training.uses_accelerate:
        screen.line(("Your loop must set: ", "cyan"), "; ".join(loop_must_set(plan.spec)) + ".", hang=2)
    edited = edited_files(options["plan"]) if options["plan"] else []
    if unused := [name for name in edited if name not in ("plan.json", "job.sbatch")]:
        warnings = [
            *warnings,
            f"Your edits to {', '.join(unused)} are not used: run renders from plan.json. Put them in "
            "its accelerate or deepspeed key, or use launch.sh.",
        ]
    for warning in warnings:
        screen.line(("Warning: ", "yellow"), warning, hang=9)
    findings = [finding for finding in run_findings(plan, script) if finding.severity != "note"]
    show_findings(screen, findings)
    if any(finding.severity == "error" for finding in findings) and not options["ignore_check"]:
        screen.line("Not launched. Fix the errors above, or pass --ignore-check.")
        raise SystemExit(1)
    if plan.fits is False and not options["ignore_fit"]:
        screen.line("Not launched. Make one of these changes, or pass --ignore-fit.")
        raise SystemExit(1)
    screen.line()


def _launch(request: Request, screen: Screen, plan: Plan, script: Script, options: Mapping[str, Any]) -> int:
    words = script_words(script, plan.spec, plan.origins, plan.shape)
    dry_run = options["dry_run"]
    node = find_node(
        plan.spec.machine.nodes,
        *(options[name] for name in ("node_rank", "main_address", "main_port", "join_timeout")),
    )
    warnings: list[str] = []
    if not dry_run:
        plan, warnings = preflight(
            plan, request, script, node, ignore_fit=options["ignore_fit"], say=progress
        )
        words = script_words(script, plan.spec, plan.origins, plan.shape)  # the plan may be a new one
    _present(screen, plan, script, warnings, options)
    launch = Run(
        request=request,
        plan=plan,
        script=script,
        words=words,
        node=node,
        out=options["out"] or new_run_folder(),
        **{name: options[name] for name in ("overwrite", "ignore_fit", "resume", "retries")},
    )
    for name, (value, reason) in launch_variables(plan.spec, node).items():
        screen.line(f"{assignment(name, value)}  ", (f"# {reason}", "dim"), hang=4)
    if dry_run:
        launch.write_files()
        print_command(typed_command(launch.arguments), launch.variables)
        return 0
    print_command(typed_command(launch.arguments), launch.variables, stderr=True)
    record = launch.carry_out(lambda message: screen.line(("ckptlaunch: ", "yellow"), message, hang=2))
    with contextlib.suppress(OSError):  # after SIGHUP there may be no terminal
        show_outcome(screen, record, launch.folder.path)
    return int(record["exit_code"])


def _submit(screen: Screen, plan: Plan, script: Script, options: Mapping[str, Any]) -> int:
    """Submits the job. Its machine is checked when it starts, and its set-up lines may bring other libraries."""
    words = script_words(script, plan.spec, plan.origins, plan.shape)
    if not (options["dry_run"] or plan.spec.overrides.slurm["setup"]) and (
        missing := list(missing_libraries(plan.spec, script))
    ):
        raise InputError("\n".join(missing))
    files = render_slurm_files(plan, for_a_script=True)
    _present(screen, plan, script, [], options)
    folder = options["out"] or new_run_folder()
    write_folder(folder, files, options["overwrite"])
    passed_on = [flag(name) for name in ("ignore_fit", "ignore_check") if options[name]]
    if options["retries"] is not None:
        passed_on.append(f"--retries={options['retries']}")
    command = sbatch_command(folder, [*passed_on, *words])
    print_command(command, stderr=not options["dry_run"])
    if not options["dry_run"]:
        job_id = submit(command, plan.spec.overrides.variables)
        click.echo(f"Submitted batch job {job_id}")
        screen.line(f"Its log and record.json will be in {folder / f'job-{job_id}'}.")
    return 0
