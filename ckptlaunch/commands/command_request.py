"""Add a command to a request: its script, and its launcher's flags and configs as pins."""

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ckptlaunch.check.launch import Launch
from ckptlaunch.commands import launchers
from ckptlaunch.commands.command_configs import launch_of
from ckptlaunch.commands.command_ranks import (
    COUNTING_OPTIONS,
    MEETING_VARIABLES,
    VISIBLE,
    Ranks,
    meeting_place,
)
from ckptlaunch.commands.config_pins import ConfigPins
from ckptlaunch.commands.training_command import Command
from ckptlaunch.common.documents import read_text
from ckptlaunch.common.errors import InputError, shown
from ckptlaunch.common.mappings import merged
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.schema import parse_value
from ckptlaunch.libraries import accelerate_keys
from ckptlaunch.libraries.argument_classes import HARMLESS
from ckptlaunch.libraries.script import Script, read_script
from ckptlaunch.libraries.script_arguments import LOCAL_RANK_WORD, long_flags
from ckptlaunch.libraries.trainer_table import KEY_OF_ARGUMENT, trainer_defaults
from ckptlaunch.libraries.variables import ALLOCATOR_VARIABLES, HUB_KERNELS
from ckptlaunch.planning.layers import Layer
from ckptlaunch.planning.request import Request
from ckptlaunch.shell.unresolved import as_written, is_unresolved

# The launcher sets these for each rank.
_OF_A_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", *MEETING_VARIABLES)
_MOVE_MEMORY = (VISIBLE, HUB_KERNELS, *ALLOCATOR_VARIABLES)
# By these a script can configure accelerate with no launcher, which the plan would not see.
_CONFIGURE_ACCELERATE = (
    "ACCELERATE_USE_",
    "ACCELERATE_MIXED_",
    "ACCELERATE_GRADIENT_",
    "ACCELERATE_DEEPSPEED_",
    "FSDP_",
)
_TAKES_A_VALUE = re.compile(
    r"(_(dir|name|id|path|file|steps|rate|token|strategy|to|epochs|limit|ratio|type|num_workers|proc|decay|norm|split"
    r"|field|samples|timeout)|resume_from_checkpoint|dataset_config|seed|project)$"
)


class Commanded(NamedTuple):
    request: Request
    command: Command
    launch: Launch
    pins: dict[str, Any]
    meeting: Mapping[str, Any]  # values for `run`'s options about nodes
    is_whole: bool  # the script and all its arguments are known, so that it can be rehearsed


def with_command(request: Request, command: Command) -> Commanded:
    if command.framework:
        raise InputError(
            f"This command starts {command.framework}'s trainer, and ckptlaunch does not launch other frameworks' "
            "trainers. To plan a recipe of LLaMA-Factory or axolotl, use `ckptlaunch plan --job RECIPE.yaml`."
        )
    flags = {key: value for key, value in request.values.items() if request.origins[key] is Origin.FLAG}
    name, arguments, is_whole = resolved_script_words(command, flags)
    script = _script(command, name, arguments)
    launch = launch_of(command, script, arguments)
    pins = Ranks(command, launch, flags).job_keys()
    configs = ConfigPins(command, launch, flags)
    pins |= configs.job_keys(pins.get("gpus"))
    if variables := _variables(command, script, flags):
        pins["env"] = parse_value("env", variables)
    if command.allocation.options:
        pins["slurm"] = parse_value("slurm", command.allocation.slurm_key())
    name_unresolved_options(command, flags)
    _name_unknown_keys(command, launch)
    notes = [*command.notes, *_on_what_is_replaced(command, configs.replaced, pins), *command.gaps.values()]
    layers = [Layer(Origin.COMMAND, pins), *([] if script else _from_arguments_alone(launch))]
    request = replace(
        request,
        script=script,
        layers=(*request.layers, *layers),
        notes=(*request.notes, *dict.fromkeys(notes)),
        found_unknown=(*request.found_unknown, *command.gaps),
        for_cluster=request.for_cluster or bool(command.allocation.options),
    )
    # A flag adds to the command's config.
    for key in flags.keys() & pins.keys() & {"accelerate", "deepspeed"}:
        request = request.with_values({key: merged(pins[key], flags[key])}, Origin.FLAG)
    if command.launcher_keys:
        understood = (*request.values.get("understood", ()), *command.launcher_keys)
        request = request.with_values({"understood": understood}, Origin.COMMAND)
    meeting = meeting_place(command, launch) if request.values.get("nodes", 1) > 1 else {}
    return Commanded(request, command, launch, pins, meeting, is_whole and script is not None)


def resolved_script_words(
    command: Command, flags: Mapping[str, Any]
) -> tuple[tuple[str, ...], tuple[str, ...], bool]:
    """The script's name, its arguments less those that are unresolved, and whether that is all of them."""
    split = 2 if command.script_words[0] == "-m" else 1
    name, words = command.script_words[:split], command.script_words[split:]
    dropped: set[int] = set()
    unclaimed = set(range(len(words)))
    for flag in long_flags(words):
        is_harmless = has_a_harmless_value(flag.name)
        own = flag.positions[:2] if is_harmless else flag.positions  # what follows may be any other flags
        unclaimed -= set(own)
        text = " ".join(words[position] for position in own)
        if is_harmless or not is_unresolved(text):
            continue
        if len(own) > 2 and not is_unresolved(words[own[0]] + words[own[1]]):
            unclaimed |= set(own[2:])
            continue
        dropped |= set(own)
        if KEY_OF_ARGUMENT.get(flag.name) not in flags:
            command.note_unresolved(f"--{as_written(flag.name)}", text, as_written(flag.name))
    for position in sorted(unclaimed):
        if is_unresolved(words[position]):
            command.note_unresolved("An argument of the script", words[position])
            dropped.add(position)
    arguments = tuple(as_written(word) for position, word in enumerate(words) if position not in dropped)
    return name, arguments, not dropped


def has_a_harmless_value(argument: str) -> bool:
    """A switch has none. The word after it may hold anything, and so may the file after --config."""
    return argument in HARMLESS and _TAKES_A_VALUE.search(argument) is not None


def _script(command: Command, name: tuple[str, ...], arguments: tuple[str, ...]) -> Script | None:
    """None where a shell script names one that is not on this machine."""
    try:
        with on_python_path(command):
            script = read_script([*map(as_written, name), *arguments])
    except InputError as error:
        if command.file is None:
            raise
        command.gaps[as_written(name[-1])] = f"{error} Only its arguments were read."
        return None
    flag, options = command.launcher.rank_flag, command.options
    is_told_its_rank = flag in script.declared_flags and options.keys().isdisjoint(
        ("no_local_rank", "use_env")
    )
    if flag and is_told_its_rank and not script.takes_only_a_file:
        return replace(script, arguments=(f"{script.declared_flags[flag]}={LOCAL_RANK_WORD}", *arguments))
    return script


@contextlib.contextmanager
def on_python_path(command: Command) -> Iterator[None]:
    """Meanwhile a module is found where the command's own PYTHONPATH has it."""
    before = list(sys.path)
    sys.path += filter(None, command.variables.get("PYTHONPATH", "").split(os.pathsep))
    try:
        yield
    finally:
        sys.path[:] = before


def _from_arguments_alone(launch: Launch) -> list[Layer]:
    defaults = {**trainer_defaults(launch.trainer), "trainer": launch.trainer, "mode": "full"}
    return [Layer(Origin.SCRIPT_DEFAULT, defaults), Layer(Origin.SCRIPT, launch.argument_keys)]


def _variables(command: Command, script: Script | None, flags: Mapping[str, Any]) -> dict[str, str]:
    """The variables for the ranks."""
    variables, unknown = {}, []
    for name, value in command.variables.items():
        holds_options = command.file is not None and " --" in f" {value}" and not name.endswith("FLAGS")
        if name in _OF_A_RANK or (holds_options and not _matters(name, script, flags)):
            continue
        if name.startswith(_CONFIGURE_ACCELERATE):
            command.gaps[name] = (
                f"{name} would change accelerate's settings without the plan knowing, so it is not passed on."
            )
        elif not is_unresolved(value):
            variables[name] = value
        elif _matters(name, script, flags):
            command.note_unresolved(name, value)
        else:
            unknown.append(name)
    if unknown:
        command.notes.append(
            f"The script works out {', '.join(unknown)} as it runs. Export each of them before `ckptlaunch run`."
        )
    return variables


def _matters(name: str, script: Script | None, flags: Mapping[str, Any]) -> bool:
    return "gpus" not in flags if name == VISIBLE else may_move_memory(name, script)


def may_move_memory(name: str, script: Script | None) -> bool:
    """Whether a variable is one of the libraries' that do, or one that the script reads."""
    is_read_by_the_script = script is not None and any(
        f"{quote}{name}{quote}" in read_text(script.file) for quote in "'\""
    )
    return name in _MOVE_MEMORY or is_read_by_the_script


def name_unresolved_options(command: Command, flags: Mapping[str, Any]) -> None:
    for name, value in command.options.items():
        is_settled = name in COUNTING_OPTIONS and "gpus" in flags
        if name in command.launcher.read and is_unresolved(str(value)) and not is_settled:
            command.note_unresolved(f"--{name}", str(value), name)


def _name_unknown_keys(command: Command, launch: Launch) -> None:
    """The keys of an accelerate config that ask for something, and that nothing here has read."""
    table = launchers.ACCELERATE
    known = (
        *table.read,
        *table.meeting,
        *table.replaced,
        *accelerate_keys.TOP_LEVEL,
        *accelerate_keys.OLD_TOP_LEVEL,
    )
    for name, setting in launch.launcher.options.items():
        is_of_fsdp = name.startswith("fsdp_")  # judged with the others, or not in use
        if name not in known and not is_of_fsdp and setting.value and setting.switch is not False:
            why = f"{setting.file} has {name}, which ckptlaunch does not know and does not pass on."
            command.gaps.setdefault(name, why)
    for name, allowed in (
        ("distributed_type", launch.distributed_type),
        ("mixed_precision", launch.launcher.precision.value),
    ):
        setting = launch.option(name)
        if setting.value and allowed is None:
            raise InputError(f"{setting.file}: accelerate has no {name} {shown(setting.value)}. Correct it.")


def _on_what_is_replaced(command: Command, of_configs: list[str], pins: Mapping[str, Any]) -> Iterator[str]:
    table = command.launcher
    idle = (*table.replaced, *(table.meeting if pins.get("nodes", 1) == 1 else ()))
    if names := [*(f"--{name}" for name in command.options if name in idle), *of_configs]:
        yield (
            "`ckptlaunch run` starts the ranks, loads the model and keeps the log in its own way, so it does not "
            f"use {', '.join(names)}."
        )
    program = command.words[0]
    folder = os.path.dirname(shutil.which(program) or program)  # noqa: PTH120
    if os.sep in program and os.path.abspath(folder) != os.path.dirname(sys.executable):  # noqa: PTH100, PTH120
        yield f"The ranks run in the Python that runs ckptlaunch, and not in that of {as_written(program)}."
