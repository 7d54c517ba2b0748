"""Find the training commands of a shell or sbatch script."""

import contextlib
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from ckptlaunch.commands import launchers
from ckptlaunch.commands.allocation import Allocation, directives, slurm_options
from ckptlaunch.commands.command_ranks import VISIBLE
from ckptlaunch.commands.command_request import may_move_memory, on_python_path
from ckptlaunch.commands.training_command import Command, ShellJob, is_program, parse_command
from ckptlaunch.common.errors import InputError
from ckptlaunch.hardware.visible_gpus import visible_devices
from ckptlaunch.libraries.argument_classes import COUNTED, HARMLESS
from ckptlaunch.libraries.script import Script, read_script
from ckptlaunch.libraries.script_arguments import long_flags
from ckptlaunch.shell.script_reader import Invocation, Reading, read_shell_script, script_text
from ckptlaunch.shell.shell_state import State, items_of
from ckptlaunch.shell.shell_syntax import Source
from ckptlaunch.shell.unresolved import as_written, is_one_mark, is_unresolved, requoted
from ckptlaunch.shell.wrappers import ENVIRONMENT_MANAGERS, PLAIN_WRAPPERS, SHELLS

_PARENTS_SEARCHED = 3
_TRAINING_VERB = re.compile(r"\b(train|launcher|run|sft|rlhf|pt)\b")  # of another framework's program
_TRAINING_NAME = re.compile(r"train|tun[ei]|sft")  # of a script that cannot be read
# How surely a command trains. Only those of the highest kind that a script has are taken.
_NO, _BY_ITS_FLAGS, _BY_ITS_LAUNCHER, _BY_ITS_CODE = range(4)


def first_shell_job(words: Sequence[str], flags: Mapping[str, Any]) -> ShellJob:
    """The job to plan. It names the script's other jobs as not understood."""
    job, *others = shell_jobs(words, flags)
    why = (
        f"The script starts {len(others) + 1} different jobs, and this plan is for the one at {job.place}. "
        "`ckptlaunch check` estimates each of them."
    )
    job.command.gaps |= {other.place: why for other in others}
    return job


def shell_jobs(words: Sequence[str], flags: Mapping[str, Any]) -> list[ShellJob]:
    """The different jobs that a script would start, in its order. `words` are the script and its arguments.

    They may start with a shell, or with sbatch and its options. `flags` are ckptlaunch's own.
    """
    before, path, arguments = _taken_apart(words)
    text = script_text(path)
    allocation = Allocation(slurm_options([*directives(text, str(path)), *before]))
    failures: list[InputError] = []
    for folder in _starting_folders(path):
        reading = _read(text, path, arguments, folder, allocation, flags)
        allocation = replace(allocation, setup=tuple(map(_shell_line, dict.fromkeys(reading.setup))))
        ranked = _ranked(reading, path, allocation, failures)
        if any(kind == _BY_ITS_CODE for kind, _ in ranked):
            return _distinct(ranked, reading)
        if folder == Path.cwd():
            from_here = (ranked, reading)
    if jobs := _distinct(*from_here):
        return jobs
    raise failures[0] if failures else _nothing_found(path, reading)


def _taken_apart(words: Sequence[str]) -> tuple[Sequence[str], Path, Sequence[str]]:
    start = 0
    if words[0] in (*SHELLS, "sbatch"):
        start = next((at for at in range(1, len(words)) if os.path.isfile(words[at])), len(words) - 1)  # noqa: PTH113
    return words[1:start] if words[0] == "sbatch" else (), Path(words[start]), words[start + 1 :]


def _starting_folders(path: Path) -> list[Path]:
    """A script's paths start from wherever it is run: here, beside it, or at the top of its project."""
    beside = Path(os.path.abspath(path)).parents  # noqa: PTH100
    return list(dict.fromkeys([Path.cwd(), *beside[:_PARENTS_SEARCHED]]))


def _read(
    text: str,
    path: Path,
    arguments: Sequence[str],
    folder: Path,
    allocation: Allocation,
    flags: Mapping[str, Any],
) -> Reading:
    inherited = dict(os.environ)
    if allocation.options:
        inherited |= allocation.variables(str(folder))
    exported = allocation.exported_variables()
    state = State(
        inherited=inherited,
        folder=os.path.normpath(folder / allocation.options.get("chdir", "")),
        arguments=(str(path) if folder == Path.cwd() else os.path.relpath(path, folder), *arguments),
        variables={name: items_of([value]) for name, value in exported.items()},
        exported=frozenset(exported),
    )
    return read_shell_script(
        Source(text, str(path)), state, is_wanted=_may_train, cards=_cards(allocation, flags)
    )


def _cards(allocation: Allocation, flags: Mapping[str, Any]) -> Callable[[], int | None]:
    @cache
    def count() -> int | None:
        if "gpus" in flags:
            return int(flags["gpus"] // flags.get("nodes", allocation.nodes))
        if allocation.options or "gpu_type" in flags:  # the script is for another machine
            return allocation.gpus_a_node
        with contextlib.suppress(InputError):
            return len(visible_devices({})) or None
        return None

    return count


def _may_train(word: str) -> bool:
    return is_program(word) or word.endswith(".py")


def _shell_line(words: Sequence[str]) -> str:
    return " ".join(requoted(shlex.quote(word)) for word in words)


def _ranked(
    reading: Reading, path: Path, allocation: Allocation, failures: list[InputError]
) -> list[tuple[int, ShellJob]]:
    ranked = []
    for invocation in reading.invocations:
        folder = Path(invocation.folder)
        is_here = not is_unresolved(invocation.folder) and os.path.isdir(folder)  # noqa: PTH112
        for candidate in [folder] if is_here else _starting_folders(path):
            with contextlib.chdir(candidate):
                try:
                    command = _command(invocation, allocation)
                except InputError as error:
                    # Such as `python -c` or `accelerate env`, beside the real command.
                    if any(word.text.startswith("--") for word in invocation.words):
                        failures.append(InputError(f"{invocation.place}: {error}"))
                    break
                if not is_here:
                    command.notes.append(
                        f"The script changes to {as_written(invocation.folder)}, which is not on this machine. "
                        f"Its files were looked for in {candidate}."
                    )
                ranked.append(
                    (_how_surely_it_trains(command), ShellJob(command, candidate, invocation.place))
                )
            if ranked[-1][0] == _BY_ITS_CODE:
                break
    return ranked


def _command(invocation: Invocation, allocation: Allocation) -> Command:
    words = [word.text for word in invocation.words]
    start = next(at for at, word in enumerate(words) if not is_one_mark(word))
    command = parse_command(words[start:])
    if start:
        command.note_unresolved("The program that starts the script", "".join(words[:start]))
    command.variables = {**invocation.variables, **command.variables}
    command.file, command.written, command.allocation = invocation.file, invocation.written, allocation
    lines = {flag.name: invocation.words[flag.positions[0]].line for flag in long_flags(words)}
    command.lines = lines | {"": invocation.words[0].line}
    for program, options in invocation.wrappers:
        if program == "srun":
            command.allocation = allocation.within_srun(options)
            command.variables = Allocation(slurm_options(options)).exported_variables() | command.variables
        elif program in ENVIRONMENT_MANAGERS:
            command.notes.append(
                f"The script trains under `{program} run`. Start ckptlaunch in that environment."
            )
        elif program not in PLAIN_WRAPPERS:
            command.gaps[program] = (
                f"The script trains under {program}, whose effect on the job is not known."
            )
    return command


def _script_of(command: Command) -> Script | None:
    with contextlib.suppress(InputError), on_python_path(command):
        return read_script(command.script_words)
    return None


def _how_surely_it_trains(command: Command) -> int:
    if command.framework:
        return _BY_ITS_CODE if _TRAINING_VERB.search(" ".join(command.script_words[:2])) else _NO
    script = _script_of(command)
    if script and script.trainer and (script.trainer != "custom" or "backward" in script.names):
        return _BY_ITS_CODE
    if command.launcher is not launchers.PYTHON:
        return _BY_ITS_LAUNCHER
    has_its_flags = any(flag.name in (*COUNTED, "learning_rate") for flag in long_flags(command.script_words))
    is_named_so = _TRAINING_NAME.search("".join(command.script_words[:2]))
    return _BY_ITS_FLAGS if has_its_flags or is_named_so else _NO


def _distinct(ranked: Sequence[tuple[int, ShellJob]], reading: Reading) -> list[ShellJob]:
    """One of each job. Those of a sweep over the learning rate or the seed are the same."""
    highest = max((kind for kind, _ in ranked), default=_NO)
    jobs: dict[tuple[str, ...], ShellJob] = {}
    for kind, job in ranked:
        if kind and kind >= min(highest, _BY_ITS_LAUNCHER):
            with contextlib.chdir(job.folder):
                jobs.setdefault((str(job.folder), *_what_moves_memory(job.command)), job)
    for job in jobs.values():
        job.command.gaps |= dict(reading.gaps)
    # One that is seen to train comes before one that only has a launcher, which may be an evaluation.
    surest = [job for kind, job in ranked if kind == highest]
    return sorted(jobs.values(), key=lambda job: not any(job is other for other in surest))


def _what_moves_memory(command: Command) -> tuple[str, ...]:
    idle = (*HARMLESS, *command.launcher.meeting, *command.launcher.replaced)
    skipped = {at for flag in long_flags(command.words) if flag.name in idle for at in flag.positions[:2]}
    words = [word for at, word in enumerate(command.words) if at not in skipped]
    paths = (os.path.abspath(word.rpartition("=")[2]) for word in words)  # noqa: PTH100
    written = [command.written[path] for path in paths if path in command.written]

    variables = dict(command.variables)
    cards = len(variables.pop(VISIBLE, "").split(","))
    script = _script_of(command) if variables else None
    settings = [f"{name}={value}" for name, value in variables.items() if may_move_memory(name, script)]
    return (str(cards), *sorted(settings), *words, *written)


def _nothing_found(path: Path, reading: Reading) -> InputError:
    if reading.exit_place:
        return InputError(
            f"{path} stops at {reading.exit_place} before it trains. If it takes arguments, put them after its "
            "name; if it takes variables, export them."
        )
    return InputError(
        f"No training command was found in {path}. ckptlaunch looks for python, trl, torchrun, accelerate launch "
        "and deepspeed. Give it that command, as in `ckptlaunch plan python train.py`."
    )
