"""The launch of a command that starts another framework's trainer. It can be estimated, and is never run."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckptlaunch.check.config_files import Kind, read_config_file
from ckptlaunch.check.grouping import launches
from ckptlaunch.check.launch import COMMAND_LINE, Launch
from ckptlaunch.commands.command_configs import launch_of
from ckptlaunch.commands.command_ranks import Ranks
from ckptlaunch.commands.command_request import name_unresolved_options, resolved_script_words
from ckptlaunch.commands.launchers import PYTHON, TORCHRUN
from ckptlaunch.commands.training_command import Command
from ckptlaunch.common.documents import DOCUMENT_SUFFIXES
from ckptlaunch.common.errors import InputError
from ckptlaunch.libraries.configs.settings import Config
from ckptlaunch.libraries.script_arguments import long_flags, parse_flags
from ckptlaunch.shell.wrappers import ASSIGNMENT


def recipe_launch(command: Command, base: Launch) -> tuple[Launch, dict[str, Any]]:
    """The launch, and the job keys of its machine. `base` holds ckptlaunch's own options."""
    _, arguments, _ = resolved_script_words(command, base.flags)
    in_flags = {position for flag in long_flags(arguments) for position in flag.positions}
    loose = [word for position, word in enumerate(arguments) if position not in in_flags]
    recipes = [word for word in loose if word.lower().endswith(DOCUMENT_SUFFIXES) and "=" not in word]
    if recipes and os.path.abspath(recipes[0]) in command.written:  # noqa: PTH100
        command.gaps[recipes[0]] = f"The script writes {recipes[0]} itself, so its content is not known."
    settings = {found[1]: found[2] for found in map(ASSIGNMENT.fullmatch, loose) if found} | parse_flags(
        arguments
    )
    _take_process_count(command, settings)
    own = Config(command.file or COMMAND_LINE, settings, {(): command.lines[""]} if command.lines else {})
    files = [read_config_file(Path(name), Kind.ARGUMENTS) for name in recipes[:1]]
    of_the_launcher = launch_of(command, None, ())
    files += [file for file in of_the_launcher.files if file.kind is Kind.ACCELERATE]
    launch = next(launches(files, own if settings else None, base))
    if launch.recipe is None:
        raise InputError(
            f"This command starts {command.framework}'s trainer, and no recipe that ckptlaunch can read was found "
            "in it. It reads those of TRL, LLaMA-Factory and axolotl, and does not launch other frameworks' trainers."
        )
    name_unresolved_options(command, base.flags)
    machine = Ranks(command, of_the_launcher, base.flags).job_keys()
    return replace(launch, launcher_flags=of_the_launcher.launcher_flags), machine


def _take_process_count(command: Command, settings: dict[str, Any]) -> None:
    """A framework's own program starts a launcher: axolotl's with a flag's count, LLaMA-Factory's with variables'."""
    if command.launcher is not PYTHON:
        return
    given = {option: command.variables.get(option.upper()) for option in ("nproc_per_node", "nnodes")}
    given["nproc_per_node"] = settings.pop("num_processes", given["nproc_per_node"])
    if counts := {option: str(value) for option, value in given.items() if value}:
        command.launcher, command.options = TORCHRUN, {"nproc_per_node": "gpu", **counts}
