"""Check files, and the arguments given beside them."""

from collections.abc import Iterator, Sequence
from os.path import isdir, realpath
from pathlib import Path
from typing import NamedTuple

from ckptlaunch.check.apply import faults, finding, in_order
from ckptlaunch.check.before_run import run_findings
from ckptlaunch.check.config_files import ConfigFile, Kind, NotAConfigError, read_config_file
from ckptlaunch.check.findings import Finding
from ckptlaunch.check.grouping import groups, launches
from ckptlaunch.check.launch import COMMAND_LINE, Launch
from ckptlaunch.check.launch_plans import with_plan
from ckptlaunch.common.errors import InputError
from ckptlaunch.hardware.gpus import find_gpu
from ckptlaunch.job.origin import Origin
from ckptlaunch.libraries.configs.settings import Config
from ckptlaunch.libraries.script_arguments import parse_flags
from ckptlaunch.planning.request import Request

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".conf", ".sh")


class Report(NamedTuple):
    findings: list[Finding]
    launches: list[Launch]  # each with its estimate
    unreadable: list[str]  # why, for each file that could not be read


def check_files(
    paths: Sequence[Path], arguments: Sequence[str], asked: Request, each: bool = False
) -> Report:
    """Checks files, given the job options in `asked`.

    With `each`, every file stands alone, and those that are no configs are passed over.
    """
    if "gpu_type" in asked.values:
        find_gpu(asked.values["gpu_type"], asked.values.get("gpu_memory"))
    flags = {key: value for key, value in asked.values.items() if asked.origins[key] is Origin.FLAG}
    base = Launch(
        flags=flags, job_file={key: value for key, value in asked.values.items() if key not in flags}
    )
    command_line = Config(COMMAND_LINE, parse_flags(arguments)) if arguments else None
    report = Report(findings=[], launches=[], unreadable=[])
    config_files = list({realpath(s.path): s for s in _read(paths, each, report.unreadable)}.values())
    for group in (
        [[config_file] for config_file in config_files]
        if each or (paths and not config_files)
        else groups(config_files)
    ):
        try:
            found = list(launches(group, command_line, base))
        except InputError as error:
            report.unreadable.append(str(error))
            continue
        for launch in found:
            if any(_reads_the_same(launch, other) for other in report.launches):
                continue
            if "model" in flags or not each:  # a hook must not wait for the hub
                launch = with_plan(launch)
            report.launches.append(launch)
            report.findings.extend(_findings(launch))
    return report._replace(findings=in_order(report.findings))


def _read(paths: Sequence[Path], skip_others: bool, unreadable: list[str]) -> Iterator[ConfigFile]:
    for path in paths:
        is_folder, count = isdir(path), 0  # noqa: PTH112  Path.is_dir raises on an overlong name
        inside = (file for file in path.glob("*") if file.suffix in _CONFIG_SUFFIXES and file.is_file())
        for file in sorted(inside) if is_folder else [path]:
            try:
                yield read_config_file(file)
                count += 1
            except InputError as error:
                if not (isinstance(error, NotAConfigError) and (skip_others or is_folder)):
                    unreadable.append(str(error))
                    count += 1
        if is_folder and not count and not skip_others:
            unreadable.append(f"{path} holds no config files. Name the files, or the folder that has them.")


def _reads_the_same(launch: Launch, other: Launch) -> bool:
    return {realpath(s.path) for s in launch.files} == {realpath(s.path) for s in other.files}


def _findings(launch: Launch) -> Iterator[Finding]:
    yield from (finding(rule, fault) for rule, fault in faults(launch))
    plan = launch.plan
    if plan and [config_file.kind for config_file in launch.files] == [Kind.JOB]:
        # A job's overrides are checked as they would be rendered.
        yield from (found._replace(file=launch.files[0].document.name) for found in run_findings(plan, None))
