"""`ckptlaunch plan train.sh`"""

import contextlib
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ckptlaunch.cli.job_request import PATH_KEYS, path_from, plan_for, with_paths_from
from ckptlaunch.cli.recipe_report import (
    recipe_as_json,
    recipe_summary,
    refuse_files_for_a_framework,
    show_advice,
    show_suggestions,
)
from ckptlaunch.cli.report import show_plan
from ckptlaunch.cli.screen import Screen
from ckptlaunch.cli.shell_script_check import estimated_launch
from ckptlaunch.cli.slurm_options import for_slurm, slurm_words, wants_slurm
from ckptlaunch.cli.typed_options import given_options, typed_words
from ckptlaunch.commands.command_request import with_command
from ckptlaunch.commands.matching_command import matching_command, matching_options
from ckptlaunch.commands.training_command import ShellJob
from ckptlaunch.common.errors import InputError
from ckptlaunch.common.secrets.hiding_streams import print_command, print_json
from ckptlaunch.common.secrets.shell_references import shell_words
from ckptlaunch.job.origin import Origin
from ckptlaunch.planning.machine_defaults import ASSUMED_GPU
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.planner import plan_without_estimate
from ckptlaunch.planning.request import Request
from ckptlaunch.rehearsal.script_planning import UndescribedError, plan_as_described
from ckptlaunch.shell.unresolved import requoted

_ASSUMED = {"mode": "full", "seq_len": 2048}  # where the script's own are unresolved


class ShellPlan(NamedTuple):
    plan: Plan
    folder: Path  # in which the command runs
    options: list[str]  # of `run`, beyond those that were given
    command: list[str]

    def run_command(self, options: Mapping[str, Any]) -> str:
        """The matching command on one line. `options` are those that `plan` was given."""
        return " ".join(self._for_a_shell(shell_words(self._words(options), {})))

    def show_run_command(self, screen: Screen, options: Mapping[str, Any]) -> None:
        screen.line("The script was read, and not run. This command matches it:")
        print_command(
            self._words(options), lay_out=lambda words: screen.command_text(self._for_a_shell(words))
        )

    def _words(self, options: Mapping[str, Any]) -> list[str]:
        given = given_options(options)
        given |= {
            key: path_from(self.folder, str(given[key])) for key in given.keys() & {*PATH_KEYS, "job", "plan"}
        }
        own = [*typed_words(given), *(self.options or slurm_words(options))]
        return ["ckptlaunch", "run", *own, *self.command]

    def _for_a_shell(self, quoted_words: Sequence[str]) -> list[str]:
        going_there = f"cd {shlex.quote(os.path.relpath(self.folder))} &&"
        return [*([] if self.folder == Path.cwd() else [going_there]), *map(requoted, quoted_words)]


def plan_shell_job(job: ShellJob, asked: Request, options: Mapping[str, Any]) -> ShellPlan:
    there = with_paths_from(job.folder, asked)
    with contextlib.chdir(job.folder):
        commanded = with_command(there, job.command)
        request = for_slurm(commanded.request, options) if wants_slurm(options) else commanded.request
        plan = _plan_of_the_whole(request) if commanded.is_whole else _plan_of_a_part(request)
    given = [key for key, origin in asked.origins.items() if origin is Origin.FLAG]
    return ShellPlan(plan, job.folder, matching_options(commanded, plan, given), matching_command(commanded))


def _plan_of_the_whole(request: Request) -> Plan:
    """A shell script is often planned away from its data, where its Python script cannot be rehearsed."""
    try:
        return plan_for(request)
    except UndescribedError:
        return _plan_of_a_part(request)


def _plan_of_a_part(request: Request) -> Plan:
    """Plans without a rehearsal, which would run the script with other arguments than its own."""
    assumed = {key: value for key, value in _ASSUMED.items() if key not in request.values}
    request = replace(request, found_unknown=(*request.found_unknown, *request.undescribed))
    request = request.with_values(assumed, Origin.DEFAULT)
    if "model" not in request.values:
        return plan_without_estimate(request, "the script's model is not known. Give --model.")
    return plan_as_described(request, ASSUMED_GPU)


def plan_framework_job(job: ShellJob, asked: Request, out: Path | None, *, as_json: bool) -> int:
    """Shows the plan of another framework's recipe, as the command would train it. Returns the exit code."""
    launch, _ = estimated_launch(job, asked)
    if launch.plan is None:
        raise InputError(f"{job.place}: {launch.why_no_plan or 'The recipe names no model. Give --model.'}")
    plan = replace(launch.plan, notes=(*launch.plan.notes, *dict.fromkeys(job.command.gaps.values())))
    if out is not None:
        refuse_files_for_a_framework(launch)
    if as_json:
        print_json(plan.to_dict() | {"recipe": recipe_as_json(launch)})
    else:
        screen = Screen()
        screen.line(recipe_summary(launch), hang=2)
        show_plan(screen, plan, in_flags=False)
        screen.line()
        show_advice(screen, launch)
        show_suggestions(screen, launch, plan)
        screen.line(
            f"ckptlaunch does not launch {job.command.framework}'s trainer, so start it as you do now."
        )
    return 1 if plan.fits is False else 0
