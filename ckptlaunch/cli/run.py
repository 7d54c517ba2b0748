"""`ckptlaunch run`"""

import os
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from ckptlaunch.cli.options import JobCommand
from ckptlaunch.cli.report import show_plan
from ckptlaunch.cli.request import plan_for, read_request
from ckptlaunch.cli.screen import Screen
from ckptlaunch.job import InputError
from ckptlaunch.job.schema import changed
from ckptlaunch.job.secrets import HIDDEN, hide, is_secret, secret_arguments
from ckptlaunch.launch.command import launch_command, launch_variables
from ckptlaunch.launch.folder import edited_files, new_run_folder, write_folder
from ckptlaunch.launch.preflight import check_machine
from ckptlaunch.launch.process import supervise
from ckptlaunch.launch.record import LOG, write_record
from ckptlaunch.launch.script_flags import script_words
from ckptlaunch.libraries.versions import installed
from ckptlaunch.planning.request import MACHINE, Request
from ckptlaunch.render.files import render_files
from ckptlaunch.render.training_args import loop_must_set


@click.command(cls=JobCommand, short_help="Plan, then launch your script through accelerate.")
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="For the configs, log and record. [ckptlaunch-runs/...]",
)
@click.option("--overwrite", is_flag=True, help="Replace files in --out that you have edited.")
@click.option("--dry-run", is_flag=True, help="Write the configs and print the command, but do not launch.")
@click.option("--ignore-fit", is_flag=True, help="Launch even if the plan does not fit.")
@click.argument("script", nargs=-1, type=click.UNPROCESSED, metavar="SCRIPT ARGS...")
def run(
    out: Path | None,
    overwrite: bool,
    dry_run: bool,
    ignore_fit: bool,
    script: tuple[str, ...],
    **options: Any,
) -> None:
    """Plan, then launch SCRIPT (a file, or -m MODULE) through accelerate. What follows SCRIPT is its own.

    \b
      ckptlaunch run train.py          # the job is in ./ckptlaunch.yaml
      ckptlaunch run --model Qwen/Qwen3-8B --mode lora --seq-len 4096 train.py
      ckptlaunch run --preset llama-3.1-8b-qlora-1x24gb -m trl.scripts.sft ...
    """
    if not script:
        raise InputError("No script is named. Add it after the options, as in `ckptlaunch run train.py`.")
    request = _for_this_installation(read_request(options, script))
    assert request.script is not None
    plan, screen = plan_for(request, without_gpus="cpu"), Screen(stderr=not dry_run)
    words = script_words(request.script, plan)
    if not dry_run:
        check_machine(plan, request.script)
    show_plan(screen, plan)
    if plan.job.trainer == "custom":
        screen.line(("Your loop must set: ", "cyan"), "; ".join(loop_must_set(plan)) + ".", hang=2)
    if options["plan"] and (edited := edited_files(options["plan"])) and edited != ["plan.json"]:
        screen.line(
            ("Warning: ", "yellow"),
            f"Your edits to {', '.join(edited)} are not used: run renders from plan.json. Put them in "
            "its accelerate or deepspeed key, or use launch.sh.",
            hang=9,
        )
    if plan.fits is False and not ignore_fit:
        screen.line("Not launched. Make one of these changes, or pass --ignore-fit.")
        raise SystemExit(1)

    folder = out or new_run_folder()
    command, variables = launch_command(plan.job, folder, words, ignore_fit), launch_variables(plan.job)
    write_folder(folder, render_files(plan), overwrite)
    secrets = [
        *secret_arguments(words),
        *(v for name, v in {**os.environ, **variables}.items() if is_secret(name, v)),
    ]
    shown = [
        f"{name}={shlex.quote(HIDDEN if is_secret(name, value) else value)}"
        for name, value in variables.items()
    ]
    line = " ".join([*shown, *(shlex.quote(hide(word, secrets)) for word in command)])
    screen.line()
    click.echo(line, err=not dry_run)
    if dry_run:
        return
    (folder / LOG).write_text(line + "\n", encoding="utf-8")
    record = write_record(folder, supervise(command, variables, folder / LOG, secrets))
    outcome = "Finished" if record["exit_code"] == 0 else f"Ended with exit code {record['exit_code']}"
    screen.line(f"{outcome}. The log and record.json are in {folder}.")
    raise SystemExit(record["exit_code"])


def _for_this_installation(request: Request) -> Request:
    """A stored plan or a preset may name other library versions than the ones that will run."""
    excluded = (
        {} if "deepspeed" in installed() else {"deepspeed": "it is not installed (`pip install deepspeed`)"}
    )
    return replace(
        request,
        job=changed(request.job, versions={}),
        sources={**request.sources, "versions": MACHINE},
        excluded=excluded,
    )
