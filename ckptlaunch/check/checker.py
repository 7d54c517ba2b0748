"""Check files, and the arguments given beside them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from os.path import isdir, realpath
from pathlib import Path
from typing import NamedTuple

from ckptlaunch.check.apply import faults, finding, in_order
from ckptlaunch.check.before_run import run_findings
from ckptlaunch.check.config_files import Kind, NotAConfigError, Source, read_source
from ckptlaunch.check.findings import Config, Finding
from ckptlaunch.check.grouping import groups, launches
from ckptlaunch.check.launch import COMMAND_LINE, Launch
from ckptlaunch.check.pinned_job import estimate
from ckptlaunch.common.errors import InputError
from ckptlaunch.hardware.gpus import find_gpu
from ckptlaunch.libraries.arguments import parse_flags
from ckptlaunch.planning.request import FLAG, Request

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".conf", ".sh")


class Report(NamedTuple):
    findings: list[Finding]
    launches: list[Launch]  # each with its estimate
    unreadable: list[str]  # why, for each file that could not be read


def check_files(
    paths: Sequence[Path], arguments: Sequence[str], asked: Request, each: bool = False
) -> Report:
    """`asked` holds the job options. With `each`, files stand alone, and those of other kinds are passed over."""
    if asked.job.gpu_type:
        find_gpu(asked.job.gpu_type, asked.job.gpu_memory)
    flags = {key: value for key, value in asked.job.given().items() if asked.sources[key] == FLAG}
    base = Launch(flags=flags, described={k: v for k, v in asked.job.given().items() if k not in flags})
    command_line = Config(COMMAND_LINE, parse_flags(arguments)) if arguments else None
    report = Report([], [], [])
    sources = list({realpath(s.path): s for s in _read(paths, each, report.unreadable)}.values())
    for group in [[source] for source in sources] if each or (paths and not sources) else groups(sources):
        try:
            found = list(launches(group, command_line, base))
        except InputError as error:
            report.unreadable.append(str(error))
            continue
        for launch in found:
            if any(_reads_the_same(launch, other) for other in report.launches):
                continue
            if "model" in flags or not each:  # a hook must not wait for the hub
                launch = replace(launch, estimate=estimate(launch))
            report.launches.append(launch)
            report.findings.extend(_findings(launch))
    return report._replace(findings=in_order(report.findings))


def _read(paths: Sequence[Path], skip_others: bool, unreadable: list[str]) -> Iterator[Source]:
    for path in paths:
        is_folder, count = isdir(path), 0  # noqa: PTH112  Path.is_dir raises on an overlong name
        inside = (file for file in path.glob("*") if file.suffix in _CONFIG_SUFFIXES and file.is_file())
        for file in sorted(inside) if is_folder else [path]:
            try:
                yield read_source(file)
                count += 1
            except InputError as error:
                if not (isinstance(error, NotAConfigError) and (skip_others or is_folder)):
                    unreadable.append(str(error))
                    count += 1
        if is_folder and not count and not skip_others:
            unreadable.append(f"{path} holds no config files. Name the files, or the folder that has them.")


def _reads_the_same(launch: Launch, other: Launch) -> bool:
    return {realpath(s.path) for s in launch.sources} == {realpath(s.path) for s in other.sources}


def _findings(launch: Launch) -> Iterator[Finding]:
    yield from (finding(rule, fault) for rule, fault in faults(launch))
    plan = launch.estimate.plan
    if plan and [source.kind for source in launch.sources] == [Kind.JOB]:
        # A job's overrides are checked as they would be rendered.
        yield from (
            found._replace(file=launch.sources[0].document.name) for found in run_findings(plan, None)
        )
