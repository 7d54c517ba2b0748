"""Read the config files that a command names, into the Launch that `check` makes of such files."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckptlaunch.check.config_files import ConfigFile, Kind, read_config_file
from ckptlaunch.check.launch import COMMAND_LINE, Launch
from ckptlaunch.commands.launchers import ACCELERATE
from ckptlaunch.commands.training_command import Command, default_accelerate_config
from ckptlaunch.common.documents import DOCUMENT_SUFFIXES, KeyPath, parse_document, typed
from ckptlaunch.common.errors import InputError, shown
from ckptlaunch.common.mappings import json_mapping
from ckptlaunch.libraries.configs.settings import Config, Setting
from ckptlaunch.libraries.script import Script
from ckptlaunch.libraries.script_arguments import is_one_file, parse_flags
from ckptlaunch.shell.unresolved import as_written, is_unresolved

_TRAINERS_OWN = ("fsdp", "fsdp_config")


def launch_of(command: Command, script: Script | None, arguments: tuple[str, ...]) -> Launch:
    """The launch that a command makes. A file that cannot be known is added to the command's gaps."""
    files = _Files(command)
    launch = Launch(
        script=script,
        job_file={"trainer": script.trainer} if script and script.trainer else {},
        argument_layers=_argument_layers(files, script, arguments),
        own_arguments=frozenset(script.flag_defaults.keys() - script.literals.keys() if script else ()),
    )
    if command.launcher is ACCELERATE:
        flags = files.flags(_resolved_options(command))
        accelerate = files.named_by(flags.at("config_file"), Kind.ACCELERATE) or files.default_config()
        launch = replace(launch, accelerate=accelerate, launcher_flags=(flags,))
    if fsdp := files.named_by(launch.argument("fsdp_config"), Kind.TRAINER_FSDP):
        lines = {("fsdp_config", *path): line for path, line in fsdp.lines.items()}
        layer = Config(fsdp.name, {"fsdp_config": fsdp.data}, {(): 1, **lines})
        launch = replace(launch, argument_layers=(*launch.argument_layers, layer))
    pointer = _deepspeed_pointer(launch)
    is_inline = json_mapping(pointer.value) is not None
    deepspeed = launch.nested(pointer.key) if is_inline else files.named_by(pointer, Kind.DEEPSPEED)
    return replace(launch, deepspeed_file=deepspeed, files=tuple(files.read))


def _resolved_options(command: Command) -> dict[str, Any]:
    """The launcher's options, with their numbers as numbers. One that is unresolved holds nothing."""
    return {
        name: None if is_unresolved(str(value)) else _as_number(value)
        for name, value in command.options.items()
    }


def _as_number(value: str | bool) -> Any:
    read = typed(value) if isinstance(value, str) else value
    return value if isinstance(read, bool) else read


def _argument_layers(
    files: "_Files", script: Script | None, arguments: tuple[str, ...]
) -> tuple[Config, ...]:
    flags = files.flags(parse_flags(arguments))
    layers = [Config(str(script.file), script.literals)] if script else []
    pointer = flags.at("config").holding(arguments[0]) if is_one_file(arguments) else flags.at("config")
    names_a_document = str(pointer.value).lower().endswith(DOCUMENT_SUFFIXES)
    # Any other script's file is its own business.
    is_the_librarys = script is None or script.uses_library_parser
    if names_a_document and is_the_librarys and (file := files.arguments_file(pointer)):
        layers.append(file)
    layers.append(replace(flags, data={**flags.data, "env": files.command.variables}))
    if script and script.trainer == "custom":
        return tuple(_without(layer, _TRAINERS_OWN) for layer in layers)
    return tuple(_without(layer, files.command.launcher_keys) for layer in layers)


def _without(layer: Config, names: tuple[str, ...]) -> Config:
    return replace(layer, data={name: value for name, value in layer.data.items() if name not in names})


def _deepspeed_pointer(launch: Launch) -> Setting:
    """The Trainer's argument, that of a script which starts DeepSpeed itself, or the launcher's option."""
    for pointer in map(launch.argument, ("deepspeed", "deepspeed_config")):
        if pointer.value and pointer.switch is None:
            return pointer
    pointer = launch.option("deepspeed_config_file")
    return pointer if launch.distributed_type == "DEEPSPEED" else pointer.holding(None)


class _Files:
    """Finds files as the libraries would: from the folder in which the command runs."""

    def __init__(self, command: Command) -> None:
        self.command = command
        self.read: list[ConfigFile] = []

    def flags(self, values: dict[str, Any]) -> Config:
        lines = self.command.lines
        placed: dict[KeyPath, int] = {(name,) if name else (): line for name, line in lines.items()}
        return Config(self.command.file or COMMAND_LINE, values, placed)

    def default_config(self) -> Config | None:
        command = self.command
        path = default_accelerate_config(command.variables)
        if path is None or "config_file" in command.options or "cpu" in command.options:
            return None
        command.notes.append(f"No --config_file is given, so accelerate's default config applies: {path}.")
        return self._kept(read_config_file(path, Kind.ACCELERATE))

    def arguments_file(self, pointer: Setting) -> Config | None:
        """A script is read from the disk, and so are its arguments, whatever a shell script writes there first."""
        if os.path.abspath(pointer.value) in self.command.written:  # noqa: PTH100
            self.command.gaps["config"] = (
                f"The script writes {pointer.value} itself, so its content is not known."
            )
        try:
            return self._kept(read_config_file(Path(pointer.value), Kind.ARGUMENTS))
        except InputError:
            return None  # the plan names it as not understood

    def named_by(self, pointer: Setting, kind: Kind) -> Config | None:
        name, command = pointer.value, self.command
        if not isinstance(name, str) or not name or name.lstrip().startswith("{"):
            return None
        text = command.written.get(os.path.abspath(name))  # noqa: PTH100
        if text is not None and is_unresolved(text):
            command.note_unresolved(f"The content of {as_written(name)}", text, pointer.key)
            return None
        if text is not None:
            command.notes.append(
                f"The script writes {name} itself. `ckptlaunch run` needs that file to exist."
            )
            return self._kept(ConfigFile(Path(name), kind, parse_document(text, name)))
        if not os.path.lexists(name):
            why = f"{pointer.key} names {shown(name)}, and there is no such file."
            if command.file is None:
                raise InputError(f"{why} Give its path from the current folder.")
            command.gaps[pointer.key] = why
            return None
        return self._kept(read_config_file(Path(name), kind))

    def _kept(self, file: ConfigFile) -> Config:
        self.read.append(file)
        return Config.of(file.document)
