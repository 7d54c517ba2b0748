"""`ckptlaunch check train.sh`"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckptlaunch.check.apply import in_order
from ckptlaunch.check.checker import Report, bare_launch, check_files, launch_findings, planned
from ckptlaunch.check.config_files import OUR_MARK, ConfigFile, Kind
from ckptlaunch.check.findings import Finding
from ckptlaunch.check.launch import Launch
from ckptlaunch.cli.job_request import with_paths_from
from ckptlaunch.commands.command_request import with_command
from ckptlaunch.commands.framework_launch import recipe_launch
from ckptlaunch.commands.shell_files import is_shell_file
from ckptlaunch.commands.training_command import Command, ShellJob
from ckptlaunch.common.documents import Document, read_text
from ckptlaunch.common.errors import InputError
from ckptlaunch.common.secrets import hide
from ckptlaunch.job.origin import Origin
from ckptlaunch.planning.request import Request

_OF_THE_MACHINE = ("gpus", "nodes", "gpu_type", "host_memory", "env")


def check_with_shell_scripts(
    paths: Sequence[Path], arguments: Sequence[str], asked: Request, each: bool
) -> Report:
    """Like `check_files`. Each shell script makes launches of its own, and `arguments` are then the script's."""
    scripts = [path for path in paths if not each and _is_the_users_script(path)]
    others = [path for path in paths if path not in scripts]
    report = check_files(others, arguments, asked, each) if others or not scripts else Report([], [], [])
    for path in scripts:
        try:
            for launch, findings in _checked(path, arguments, asked):
                report.launches.append(launch)
                report.findings.extend(findings)
        except InputError as error:
            report.unreadable.append(str(error))
    return report._replace(findings=in_order(report.findings))


def _is_the_users_script(path: Path) -> bool:
    """Our own launch.sh is read with the files that were rendered beside it."""
    with contextlib.suppress(InputError):
        return is_shell_file(path) and OUR_MARK not in read_text(path)
    return False


def _checked(path: Path, arguments: Sequence[str], asked: Request) -> Iterator[tuple[Launch, list[Finding]]]:
    from ckptlaunch.commands.shell_jobs import shell_jobs

    for job in shell_jobs([str(path), *arguments], asked.values):
        launch, findings = estimated_launch(job, asked)
        yield launch, [*findings, *_gap_findings(job.command)]


def estimated_launch(job: ShellJob, asked: Request) -> tuple[Launch, list[Finding]]:
    """A job exactly as its command would launch it, with what the rules find."""
    asked, command = with_paths_from(job.folder, asked), job.command
    told = bare_launch(asked)
    script_file = ConfigFile(Path(command.file or "").absolute(), Kind.LAUNCH_SCRIPT, Document(job.place, ""))
    of_the_script: tuple[str, ...] = ()
    with contextlib.chdir(job.folder):
        if command.framework:
            launch, pins = recipe_launch(command, told)
        else:
            commanded = with_command(asked, command)
            request, launch, pins = commanded.request, commanded.launch, commanded.pins
            launch = replace(launch, job_file={**_in_the_source(request), **told.job_file, **launch.job_file})
            # Nothing is rehearsed here, so what only that would show stays unknown.
            of_the_script = (*request.doubts.names, *request.undescribed) if request.doubts else ()
        machine = {key: value for key, value in pins.items() if key in _OF_THE_MACHINE}
        if "gpus" in told.flags:
            machine.pop("nodes", None)
        files = (script_file, *(file._replace(path=file.path.absolute()) for file in launch.files))
        launch = planned(
            replace(launch, files=files, flags={**machine, **told.flags}, from_shell_script=True)
        )
        findings = list(launch_findings(launch))
    if launch.plan:
        names = dict.fromkeys((*launch.plan.not_understood, *command.gaps, *of_the_script))
        unknown = tuple(name for name in names if name not in asked.values.get("understood", ()))
        launch = replace(launch, plan=replace(launch.plan, not_understood=unknown))
    return launch, findings


def _in_the_source(request: Request) -> dict[str, Any]:
    """What the training script says of its job, beside its arguments."""
    keys = {key: value for key, value in request.values.items() if request.origins[key] is Origin.SCRIPT}
    if request.script and request.script.mentions_peft and "mode" in request.undescribed:
        keys["mode"] = "qlora" if request.script.model_keywords.get("load_in_4bit") else "lora"
    return keys


def _gap_findings(command: Command) -> Iterator[Finding]:
    first_names = {why: name for name, why in reversed(command.gaps.items())}
    for why, name in first_names.items():
        yield Finding(
            rule="command-not-understood",
            severity="warning",
            file=command.file or "",
            line=command.lines.get(name, command.lines[""]),
            message=hide(why),
            fix="Correct it, or write out what it stands for. Until then, this part of the job is not checked.",
        )
