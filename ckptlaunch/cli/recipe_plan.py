"""`ckptlaunch plan --job RECIPE`: the recipe as it is written, and what to change in it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckptlaunch.check.apply import in_order
from ckptlaunch.check.checker import bare_launch, launch_findings, planned
from ckptlaunch.check.config_files import read_config_file
from ckptlaunch.check.grouping import launches
from ckptlaunch.check.launch import Launch
from ckptlaunch.check.recipe_advice import least_hardware
from ckptlaunch.cli.job_request import read_request
from ckptlaunch.cli.recipe_report import (
    recipe_as_json,
    recipe_summary,
    refuse_files_for_a_framework,
    show_advice,
    show_suggestions,
)
from ckptlaunch.cli.report import show_plan
from ckptlaunch.cli.screen import Screen
from ckptlaunch.cli.slurm_options import wants_slurm
from ckptlaunch.common.errors import InputError
from ckptlaunch.common.secrets.hiding_streams import print_json
from ckptlaunch.data.feeding import OwnData
from ckptlaunch.job.job_files import StoredJob
from ckptlaunch.job.schema import change_flags
from ckptlaunch.launch.folder import write_folder
from ckptlaunch.libraries import trl_configs
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.plan_data import with_lengths
from ckptlaunch.render.plan_files import render_files


def plan_recipe(
    path: Path, options: Mapping[str, Any], out: Path | None, *, overwrite: bool, as_json: bool
) -> int:
    """Plans and shows a recipe. Returns the exit code."""
    if options["plan"]:
        raise InputError("A recipe and --plan each name the whole job. Give one of them.")
    if wants_slurm(options):
        raise InputError(
            "--slurm needs the script that trains. Name it, and give it the recipe with --config."
        )
    launch, plan = _planned(path, options)
    if out is not None:
        refuse_files_for_a_framework(launch)
        write_folder(out, render_files(plan), overwrite)
    if as_json:
        print_json(plan.to_dict() | {"recipe": recipe_as_json(launch)})
    else:
        _show(Screen(), launch, plan, path, out)
    return 1 if plan.fits is False else 0


def _planned(path: Path, options: Mapping[str, Any]) -> tuple[Launch, Plan]:
    asked = replace(read_request({**options, "job": None}), stored=StoredJob({}, {}))
    launch = next(launches([read_config_file(path)], None, bare_launch(asked)))
    as_written = planned(launch)
    hardware = least_hardware(as_written)
    notes = [hardware.summary] if hardware else []
    if hardware and hardware.change and as_written.plan and not as_written.plan.fits:
        launch = replace(launch, assumed=hardware.change)
        notes.append("No hardware is named, so this plan is for the least that the recipe fits on.")
    # A recipe of TRL's leaves the sharding to its launcher. Another framework's is the whole launch.
    launch = planned(replace(launch, sharding_is_open=not (launch.recipe or launch.uses_sharding_library)))
    if launch.plan is None:
        raise InputError(f"{path}: {launch.why_no_plan or 'It names no model. Give --model.'}")
    errors = [found for found in in_order(launch_findings(launch)) if found.severity == "error"]
    errors = [found for found in errors if found.rule != "does-not-fit"]
    # A plan gives some of these faults too, with a fix in flags. The finding's fix is in the recipe's keys.
    messages = tuple(found.message for found in errors)
    warnings = [warning for warning in launch.plan.warnings if not warning.startswith(messages)]
    warnings += [f"{found.message} {found.fix}" for found in errors]
    plan = replace(launch.plan, notes=(*launch.plan.notes, *notes), warnings=tuple(warnings))
    own = OwnData.of_recipe(read_config_file(path).document.data, is_of_a_framework=launch.recipe is not None)
    return launch, with_lengths(plan, asked, own) if plan.estimate else plan


def _show(screen: Screen, launch: Launch, plan: Plan, path: Path, out: Path | None) -> None:
    screen.line(recipe_summary(launch), hang=2)
    show_plan(screen, plan, in_flags=False)
    screen.line()
    show_advice(screen, launch)
    show_suggestions(screen, launch, plan)
    if out is not None:
        screen.line(f"Wrote the configs and launch.sh to {out}.")
    if plan.fits:
        screen.line("Next:")
        screen.command(_training_command(launch, path))


def _training_command(launch: Launch, path: Path) -> list[str]:
    if launch.recipe:
        return [*launch.recipe.framework.command, str(path)]
    config = launch.trl_config
    script = ["train.py"]
    if config and config is not trl_configs.GKD:
        script = ["-m", f"trl.scripts.{config.name.removesuffix('Config').lower()}"]
    arguments = ["--config", str(path)] if launch.trainer == "trl" else [str(path)]
    return ["ckptlaunch", "run", *change_flags(dict(launch.flags)), *script, *arguments]
