"""`ckptlaunch run`"""

import contextlib
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from ckptlaunch.check import run_findings
from ckptlaunch.cli.check_command import show_findings
from ckptlaunch.cli.job_request import plan_for, read_request
from ckptlaunch.cli.outcome import show_outcome
from ckptlaunch.cli.report import show_plan
from ckptlaunch.cli.screen import Screen
from ckptlaunch.cli.slurm_options import SlurmCommand, for_slurm, wants_slurm
from ckptlaunch.common.errors import InputError
from ckptlaunch.common.run_folder import read_json, run_secrets
from ckptlaunch.common.secrets import hide
from ckptlaunch.job import Job
from ckptlaunch.job.job_files import read_plan
from ckptlaunch.job.schema import KEYS, changed, flag
from ckptlaunch.launch.command import assignment, launch_variables
from ckptlaunch.launch.folder import edited_files, new_run_folder, write_folder
from ckptlaunch.launch.nodes import JOIN_SECONDS, find_node
from ckptlaunch.launch.preflight import check_machine
from ckptlaunch.launch.requirements import missing_libraries
from ckptlaunch.launch.run import Run
from ckptlaunch.launch.script_flags import script_words
from ckptlaunch.launch.submit import sbatch_command, submit
from ckptlaunch.libraries.script import Script, read_script
from ckptlaunch.libraries.versions import installed
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.request import JOB_FILE, MACHINE, Request
from ckptlaunch.render.sbatch import render_slurm_files
from ckptlaunch.render.training_args import loop_must_set


@click.command(cls=SlurmCommand, short_help="Plan, then launch your script through accelerate.")
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="For the configs, log and record. [ckptlaunch-runs/...]",
)
@click.option("--overwrite", is_flag=True, help="Replace files in --out that you have edited.")
@click.option("--dry-run", is_flag=True, help="Write the configs and print the command, but do not launch.")
@click.option("--ignore-fit", is_flag=True, help="Launch even if the plan does not fit.")
@click.option("--ignore-check", is_flag=True, help="Launch even if `check`'s rules find an error.")
@click.option(
    "--retries",
    type=click.IntRange(0, 100),
    default=0,
    metavar="N",
    help="After a GPU runs out of memory, resume with a leaner plan.",
)
@click.option("--resume", is_flag=True, help="Go on from the last checkpoint in --out, and save on SIGTERM.")
@click.option("--node-rank", "--machine-rank", type=click.IntRange(0), metavar="N", help="This node, from 0.")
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
@click.argument("script", nargs=-1, type=click.UNPROCESSED, metavar="SCRIPT ARGS...")
def run(script: tuple[str, ...], **options: Any) -> None:
    """Plan, then launch SCRIPT (a file, or -m MODULE) through accelerate. What follows SCRIPT is its own.

    \b
      ckptlaunch run train.py          # the job is in ./ckptlaunch.yaml
      ckptlaunch run --model Qwen/Qwen3-8B --mode lora --seq-len 4096 train.py
      ckptlaunch run --preset llama-3.1-8b-qlora-1x24gb -m trl.scripts.sft ...
      ckptlaunch run --slurm --gpu-type h100-80gb --gpus 16 --retries 2 train.py
    """
    request = _request(options, script)
    assert request.script is not None
    plan, screen = plan_for(request, without_gpus="cpu"), Screen(stderr=not options["dry_run"])
    start = _submit if wants_slurm(options) else _launch
    raise SystemExit(start(screen, plan, request.script, options))


def _request(options: Mapping[str, Any], script: Sequence[str]) -> Request:
    if not script:
        raise InputError("No script is named. Add it after the options, as in `ckptlaunch run train.py`.")
    if options["resume"] and not options["out"]:
        raise InputError("--resume goes on with the run in a folder. Name it with --out.")
    if options["resume"] and wants_slurm(options):
        raise InputError("A submitted job resumes by itself when it is requeued. Drop --resume.")
    if options["as_planned"] and options["plan"] and all(options[key] is None for key in KEYS):
        request = _as_planned(options["plan"], script)
    else:
        request = read_request(options, script)
    # A stored plan or a preset may name other library versions than the ones that will run.
    excluded = (
        {} if "deepspeed" in installed() else {"deepspeed": "it is not installed (`pip install deepspeed`)"}
    )
    request = replace(
        request,
        job=changed(request.job, versions={}),
        sources={**request.sources, "versions": MACHINE},
        excluded=excluded,
    )
    return for_slurm(request, options) if wants_slurm(options) else request


def _as_planned(folder: Path, script: Sequence[str]) -> Request:
    """A stored job with its stored sources, so that the script is treated just as it would have been then."""
    job, _ = read_plan(folder)
    stored = (read_json(folder / "plan.json") or {}).get("sources", {})
    sources = {key: stored.get(key, JOB_FILE) for key in job} | {"slurm": JOB_FILE}
    return Request(Job(**job), sources, read_script(script))


def _present(
    screen: Screen, plan: Plan, script: Script, warnings: Sequence[str], options: Mapping[str, Any]
) -> None:
    """Shows the plan, and exits if it is not to be launched."""
    show_plan(screen, plan)
    if plan.job.trainer == "custom":
        screen.line(("Your loop must set: ", "cyan"), "; ".join(loop_must_set(plan)) + ".", hang=2)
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


def _launch(screen: Screen, plan: Plan, script: Script, options: Mapping[str, Any]) -> int:
    words, dry_run = script_words(script, plan), options["dry_run"]
    node = find_node(
        plan.job.nodes,
        *(options[name] for name in ("node_rank", "main_address", "main_port", "join_timeout")),
    )
    _present(
        screen,
        plan,
        script,
        [] if dry_run else check_machine(plan, script, node, options["ignore_fit"]),
        options,
    )
    launch = Run(
        plan=plan,
        script=script,
        words=words,
        node=node,
        out=options["out"] or new_run_folder(),
        **{name: options[name] for name in ("overwrite", "ignore_fit", "resume", "retries")},
    )
    for name, (value, reason) in launch_variables(plan.job, node).items():
        screen.line(f"{assignment(name, value)}  ", (f"# {reason}", "dim"), hang=4)
    if dry_run:
        launch.write_files()
        click.echo(launch.command_line)
        return 0
    click.echo(launch.command_line, err=True)
    record = launch.carry_out(lambda message: screen.line(("ckptlaunch: ", "yellow"), message, hang=2))
    with contextlib.suppress(OSError):  # after SIGHUP there may be no terminal
        show_outcome(screen, record, launch.folder.path)
    return int(record["exit_code"])


def _submit(screen: Screen, plan: Plan, script: Script, options: Mapping[str, Any]) -> int:
    """The machine is checked when the job starts. Its set-up lines may bring other libraries than these."""
    words = script_words(script, plan)
    if not (options["dry_run"] or plan.job.slurm["setup"]) and (
        missing := list(missing_libraries(plan.job, script))
    ):
        raise InputError("\n".join(missing))
    files = render_slurm_files(plan, for_a_script=True)
    _present(screen, plan, script, [], options)
    folder = options["out"] or new_run_folder()
    write_folder(folder, files, options["overwrite"])
    passed_on = [flag(name) for name in ("ignore_fit", "ignore_check") if options[name]]
    passed_on += [f"--retries={options['retries']}"] if options["retries"] else []
    command = sbatch_command(folder, [*passed_on, *words])
    click.echo(hide(shlex.join(command), run_secrets(words, plan.job.env)), err=not options["dry_run"])
    if not options["dry_run"]:
        job_id = submit(command, dict(plan.job.env))
        click.echo(f"Submitted batch job {job_id}")
        screen.line(f"Its log and record.json will be in {folder / f'job-{job_id}'}.")
    return 0
