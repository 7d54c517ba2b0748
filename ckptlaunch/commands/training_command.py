"""Take a command apart: its variables, its launcher with that one's options, and the script with its arguments."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from ckptlaunch.commands import launchers
from ckptlaunch.commands.allocation import Allocation
from ckptlaunch.commands.launchers import LauncherTable
from ckptlaunch.common.errors import InputError, did_you_mean, shown
from ckptlaunch.common.secrets import learn_from_variables
from ckptlaunch.libraries.recipes.frameworks import framework_started_by
from ckptlaunch.libraries.script_arguments import long_flags, read_arguments_file
from ckptlaunch.shell.unresolved import as_written, is_one_mark, is_unresolved, unresolved_names
from ckptlaunch.shell.wrappers import ASSIGNMENT, WRAPPERS, program_of

_PYTHON = re.compile(r"python[\d.]*")
_PYTHON_OPTION = re.compile(r"-(OO|\w)(.*)", re.DOTALL)
_TRL_TOOLS = ("env", "vllm-serve", "chat", "skills")
# Their commands start their own trainers, which ckptlaunch does not launch.
FRAMEWORKS = {
    **dict.fromkeys(("llamafactory-cli", "lmf"), "LLaMA-Factory"),
    "axolotl": "axolotl",
    "tune": "torchtune",
    "swift": "ms-swift",
}


@dataclass(kw_only=True)
class Command:
    words: tuple[str, ...]  # from the program on
    launcher: LauncherTable = launchers.PYTHON
    options: dict[str, str | bool] = field(default_factory=dict)  # the launcher's
    positions: dict[str, range] = field(default_factory=dict)  # of each option among the words
    variables: dict[str, str] = field(default_factory=dict)
    script_words: tuple[str, ...] = ()  # a file or `-m MODULE`, and its arguments
    launcher_keys: tuple[str, ...] = ()  # the keys in the script's --config file that are the launcher's
    framework: str | None = None  # whose trainer it starts
    gaps: dict[str, str] = field(default_factory=dict)  # what is not understood or not applied, with why
    notes: list[str] = field(default_factory=list)

    # Where a shell script holds it.
    file: str | None = None
    lines: Mapping[str, int] = field(default_factory=dict)  # of each long flag; the command's own is at ""
    written: Mapping[str, str] = field(default_factory=dict)  # files that the script makes, by their path
    allocation: Allocation = field(default_factory=Allocation)

    def text(self, option: str) -> str | None:
        """An option's value, if it is given and resolved."""
        value = self.options.get(option)
        return value if isinstance(value, str) and not is_unresolved(value) else None

    def note_unresolved(self, what: str, text: str, name: str | None = None) -> None:
        sources = unresolved_names(text)
        why = f"{what} depends on {', '.join(sources)}, which cannot be known without running the script."
        self.gaps |= dict.fromkeys(filter(None, (name, *sources)), why)


class ShellJob(NamedTuple):
    command: Command
    folder: Path  # in which it runs
    place: str  # its file and line


def is_program(word: str) -> bool:
    """Whether a word starts a command, where otherwise it would be the training script."""
    program = program_of(word)
    known = (*launchers.PROGRAMS, *FRAMEWORKS, "accelerate", "trl")
    return program in known or _PYTHON.fullmatch(program) is not None


def is_command(words: Sequence[str]) -> bool:
    is_a_launchers_module = words[0] == "-m" and not launchers.MODULES.keys().isdisjoint(words[1:2])
    is_assignment = ASSIGNMENT.match(words[0]) is not None and not words[0].endswith(".py")
    return is_program(words[0]) or words[0] in WRAPPERS or is_assignment or is_a_launchers_module


def parse_command(words: Sequence[str]) -> Command:
    unread = list(words)
    variables: dict[str, str] = {}
    while unread and (unread[0] == "env" or ASSIGNMENT.match(unread[0])):
        name, equals, value = unread.pop(0).partition("=")
        variables |= {name: value} if equals else {}
    learn_from_variables(variables)
    if not unread:
        raise InputError("No command follows the variables. Add one, as in `NAME=value python train.py`.")
    if unread[0] in WRAPPERS:
        raise InputError(f"{unread[0]} only starts another program. Put {unread[0]} before ckptlaunch.")
    if not is_program(unread[0]):
        unread.insert(0, "python")
    command = Command(words=tuple(unread), variables=variables)
    program = program_of(unread[0])
    if program in FRAMEWORKS:
        command.framework, command.script_words = FRAMEWORKS[program], command.words
    elif program in launchers.PROGRAMS:
        _read_launcher(command, launchers.PROGRAMS[program], start=1)
    elif program == "accelerate":
        if unread[1:2] != ["launch"]:
            raise InputError("Only `accelerate launch` trains. Write `accelerate launch train.py`.")
        _read_launcher(command, launchers.ACCELERATE, start=2)
    elif program == "trl":
        _read_trl(command)
    else:
        _read_python(command)
    if framework := framework_started_by(command.script_words):
        command.framework = framework.name
    return command


def _read_python(command: Command) -> None:
    words, position = command.words, 1
    while position < len(words) and (option := _PYTHON_OPTION.fullmatch(words[position])):
        letter, attached = option.groups()
        position += 1
        if letter == "m":
            module, rest = (attached, position) if attached else ("".join(words[position:][:1]), position + 1)
            if module in launchers.MODULES:
                _read_launcher(command, launchers.MODULES[module], start=rest)
            else:
                command.script_words = tuple(filter(None, ("-m", module))) + words[rest:]
            return
        if letter == "c":
            raise InputError("`python -c` names no script. Save the code as a file, and name that.")
        variable, value = launchers.PYTHON_VARIABLES.get(letter, (None, ""))
        if letter in ("W", "X"):
            value = attached or "".join(words[position:][:1])
            position += 0 if attached else 1
        elif attached:  # more letters follow
            words = command.words = (*words[: position - 1], f"-{letter}", f"-{attached}", *words[position:])
        if variable and value:
            command.variables[variable] = value
        else:
            command.gaps[f"-{letter}"] = f"Python's option -{letter} is not passed on to the ranks."
    _take_script(command, position)


def _read_launcher(command: Command, table: LauncherTable, start: int) -> None:
    command.launcher = table
    words, position = command.words, start
    while position < len(words):
        word = words[position]
        if word.startswith("-") and word != "--":
            position = _take_option(command, words, position)
        elif is_one_mark(word) and any(later.endswith(".py") for later in words[position + 1 :]):
            command.note_unresolved(f"An option of {table.name}", word)
            position += 1
        else:
            break
    _take_script(command, position + 1 if words[position:][:1] == ("--",) else position)
    if command.options.get("module"):
        command.script_words = ("-m", *command.script_words)


def _take_script(command: Command, position: int) -> None:
    command.script_words = command.words[position:]
    if not command.script_words:
        name = command.launcher.name
        raise InputError(f"{name} is given no script. Add one, as in `{name} train.py`.")


def _take_option(command: Command, words: Sequence[str], position: int) -> int:
    """Reads the launcher's option at this position, and returns the position after it."""
    table = command.launcher
    spelling, equals, value = words[position].partition("=")
    name, end = table.option_spelled(spelling), position + 1
    following = "".join(words[end:][:1])
    if name is None:
        hint = did_you_mean(spelling, [f"--{option}" for option in table.options])
        why = (
            f"ckptlaunch does not know {table.name}'s option {as_written(spelling)}, and does not pass it on."
        )
        command.gaps[as_written(spelling).lstrip("-")] = why + hint
        is_its_value = not (equals or following.startswith("-") or following.endswith(".py"))
        return end + 1 if is_its_value and end + 1 < len(words) else end
    if name not in table.switches and not equals:
        if end == len(words) or following.startswith("--"):
            raise InputError(f"{table.name}'s {spelling} needs a value. Add one.")
        value, end = following, end + 1
    command.options[name] = True if name in table.switches else value
    command.positions[name] = range(position, end)
    if name in table.unsupported:
        command.gaps[name] = f"{table.name}'s --{name} is something that `ckptlaunch run` cannot do."
    return end


def _read_trl(command: Command) -> None:
    """`trl sft` starts trl.scripts.sft with torchrun, or with accelerate if an option is only accelerate's."""
    words = command.words
    if len(words) < 2 or words[1].startswith("-") or words[1] in _TRL_TOOLS:
        raise InputError(f"{shown(' '.join(words[:2]))} does not train. Name a trainer, as in `trl sft`.")
    of_launchers = {*launchers.TORCHRUN.options, *launchers.ACCELERATE.options, launchers.TRL_CONFIG_OPTION}
    of_launchers -= set(launchers.ALSO_OF_TRL_SCRIPTS)
    file = read_arguments_file(words[2:], has_library_parser=True).document
    in_file = {key: str(value) for key, value in (file.data if file else {}).items() if key in of_launchers}
    flags = [flag for flag in long_flags(words) if flag.name in of_launchers]
    given = in_file | {flag.name: "".join(flag.values[:1]) for flag in flags}
    is_torchrun = given.keys() <= set(launchers.TORCHRUN.options)
    has_default_config = not given and default_accelerate_config(command.variables) is not None
    command.launcher = launchers.TORCHRUN if is_torchrun and not has_default_config else launchers.ACCELERATE
    if command.launcher is launchers.TORCHRUN:
        command.options["nproc_per_node"] = "gpu"
    for name, value in given.items():
        if name == launchers.TRL_CONFIG_OPTION:
            name, value = "config_file", _trl_accelerate_config(value)
        _take_option(command, [f"--{name}={value}"], position=0)
    command.positions = {flag.name: flag.positions for flag in flags}
    command.launcher_keys = tuple(in_file)
    taken = {position for flag in flags for position in flag.positions}
    arguments = (word for position, word in enumerate(words) if position > 1 and position not in taken)
    command.script_words = ("-m", f"trl.scripts.{words[1]}", *arguments)


def _trl_accelerate_config(name: str) -> str:
    """A file, or one of the configs that come with TRL."""
    package = find_spec("trl")  # which does not import it
    if package is None or package.origin is None or "." in name or is_unresolved(name):
        return name
    shipped = {path.stem: str(path) for path in Path(package.origin).parent.glob("accelerate_configs/*.yaml")}
    return shipped.get(name, name)


def default_accelerate_config(variables: Mapping[str, str]) -> Path | None:
    """The file that `accelerate config` wrote, which applies when no other is named."""
    known = {**os.environ, **variables}
    home = known.get("HF_HOME") or Path(known.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    path = Path(os.path.expanduser(home), "accelerate", "default_config.yaml")  # noqa: PTH111
    return path if os.path.isfile(path) else None  # noqa: PTH113  Path.is_file raises on an overlong name
