"""From a command's options and script to a request, and from that to a plan."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import click

from ckptlaunch.cli.recipe_files import refuse_recipe_as_job
from ckptlaunch.common.errors import InputError
from ckptlaunch.job.job_files import DEFAULT_JOB_FILE, StoredJob, read_job_file, read_plan, read_preset
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.repeats import parse_repeated
from ckptlaunch.job.schema import KEYS, parse_value
from ckptlaunch.planning.layers import Layer
from ckptlaunch.planning.machine_defaults import ASSUMED_GPU
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.planner import with_data
from ckptlaunch.planning.request import Request
from ckptlaunch.rehearsal.script_planning import plan_discovering

PATH_KEYS = ("model", "teacher", "dataset")


class Asked(NamedTuple):
    """A request with its script, and what only `run` needs of a command."""

    request: Request
    meeting: Mapping[str, Any] = {}  # values for its options about nodes
    unapplied: Mapping[str, str] = {}  # what the command asks for and it would not do, with why


def read_request(options: Mapping[str, Any]) -> Request:
    flags = {name: _flag_value(name, options[name]) for name in KEYS if options.get(name) is not None}
    if options["job"] and options["plan"]:
        raise InputError("--job and --plan each name the whole job. Give one of them.")
    _remark_on_split_variables(options.get("env") or ())
    preset = read_preset(options["preset"]) if options["preset"] else {}
    return Request(
        layers=(Layer(Origin.PRESET, preset), Layer(Origin.FLAG, flags)),
        stored=_stored_job(options),
        keep_script_settings=options["keep_script_settings"],
        for_cluster="slurm" in flags,
    )


def with_words(request: Request, words: Sequence[str]) -> Asked:
    """Adds what follows the options: a script with its arguments, or a whole command."""
    from ckptlaunch.commands.shell_files import names_a_shell_script
    from ckptlaunch.commands.training_command import is_command, parse_command
    from ckptlaunch.libraries.script import read_script

    if names_a_shell_script(words):
        raise InputError(
            "A shell script is only read, and never run. `ckptlaunch plan` with the same script prints the "
            "`ckptlaunch run` command that matches it."
        )
    if is_command(words):
        from ckptlaunch.commands.command_request import with_command

        commanded = with_command(request, parse_command(words))
        asked = Asked(commanded.request, commanded.meeting, commanded.command.gaps)
    else:
        asked = Asked(replace(request, script=read_script(words)))
    script = asked.request.script
    if script and script.uses_library_parser and (why := script.arguments_file.why_unread):
        progress(f"the script's file of arguments is left to it. {why}")
    return asked


def with_paths_from(folder: Path, request: Request) -> Request:
    """The request as it must be spelled in another folder."""
    moved = {key: path_from(folder, value) for key, value in request.values.items() if key in PATH_KEYS}
    for key, path in moved.items():
        if path != request.values[key]:
            request = request.with_values({key: path}, request.origins[key])
    return request


def path_from(folder: Path, name: str) -> str:
    is_a_relative_path = os.path.lexists(name) and not Path(name).is_absolute()
    return os.path.relpath(name, folder) if is_a_relative_path and folder != Path.cwd() else name


def _flag_value(name: str, given: str | tuple[str, ...]) -> Any:
    return parse_repeated(name, given) if isinstance(given, tuple) else parse_value(name, given)


def _remark_on_split_variables(given: Sequence[str]) -> None:
    for written in given:
        first, *others = parse_value("env", written) or [""]
        if others and not written.lstrip().startswith("{"):
            progress(
                f"one --env sets {', '.join((first, *others))}. If all of it is {first}'s value, "
                f"write --env '{{{first}: \"...\"}}'"
            )


def _stored_job(options: Mapping[str, Any]) -> StoredJob:
    if options["plan"]:
        return read_plan(options["plan"])
    refuse_recipe_as_job(options)
    if options["job"] or DEFAULT_JOB_FILE.exists():
        return read_job_file(options["job"] or DEFAULT_JOB_FILE)
    return StoredJob({}, {})


def progress(message: str) -> None:
    click.echo(f"ckptlaunch: {message}", err=True)


def plan_for(request: Request, without_gpus: str = ASSUMED_GPU, *, will_run: bool = False) -> Plan:
    return with_data(plan_discovering(request, progress, without_gpus, will_run=will_run), request)
