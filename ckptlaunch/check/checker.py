"""Check files, and the arguments given beside them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from os.path import isdir, realpath
from pathlib import Path
from typing import NamedTuple

from ckptlaunch.check.apply import faults, finding, in_order
from ckptlaunch.check.before_run import run_findings
from ckptlaunch.check.config_files import ConfigFile, Kind, NotAConfigError, read_config_file, real_paths
from ckptlaunch.check.findings import Finding
from ckptlaunch.check.grouping import groups, launches, with_recipe
from ckptlaunch.check.launch import COMMAND_LINE, Launch
from ckptlaunch.check.launch_plans import with_plan
from ckptlaunch.common.errors import InputError
from ckptlaunch.hardware.gpu_names import find_gpu
from ckptlaunch.job.origin import Origin
from ckptlaunch.libraries.configs.settings import Config
from ckptlaunch.libraries.script import Script, read_script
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
    script, paths = _script_among(paths, has_arguments=bool(arguments)) if not each else (None, paths)
    base = replace(bare_launch(asked), script=script)
    command_line = Config(COMMAND_LINE, parse_flags(_as_flags(arguments))) if arguments else None
    config_files, unreadable = _read(paths, skip_others=each)
    report = Report(findings=[], launches=[], unreadable=unreadable)
    if paths and not config_files:
        return report
    file_groups = [[file] for file in config_files] if each else groups(config_files)
    for group in file_groups:
        try:
            found = list(launches(group, command_line, base))
        except InputError as error:
            report.unreadable.append(str(error))
            continue
        for launch in found:
            if any(_reads_the_same(launch, other) for other in report.launches):
                continue
            if "model" in base.flags or not each:  # a hook must not wait for the hub
                launch = planned(launch)
            report.launches.append(launch)
            report.findings.extend(launch_findings(launch))
    return report._replace(findings=in_order(report.findings))


def bare_launch(asked: Request) -> Launch:
    """A launch with the job options, and no files yet."""
    flags = {key: value for key, value in asked.values.items() if asked.origins[key] is Origin.FLAG}
    job_file = {key: value for key, value in asked.values.items() if key not in flags}
    return Launch(flags=flags, job_file=job_file)


def planned(launch: Launch) -> Launch:
    launch = with_plan(launch)
    if launch.recipe and launch.gpu and launch.gpu.has_bf16 != launch.recipe.card_has_bf16:
        return with_plan(with_recipe(launch))  # the plan has found this machine's card
    return launch


def _as_flags(arguments: Sequence[str]) -> Sequence[str]:
    """LLaMA-Factory takes changes to a recipe as `key=value`, with no dashes."""
    are_pairs = all("=" in word and word.partition("=")[0].isidentifier() for word in arguments)
    return [f"--{word}" for word in arguments] if are_pairs else arguments


def _script_among(paths: Sequence[Path], *, has_arguments: bool) -> tuple[Script | None, Sequence[Path]]:
    """The training script, if one is named beside something to check, and the other paths."""
    scripts = [path for path in paths if path.suffix == ".py"]
    others = [path for path in paths if path not in scripts]
    if len(scripts) != 1 or not (others or has_arguments):
        return None, paths
    return read_script([str(scripts[0])]), others


def _read(paths: Sequence[Path], skip_others: bool) -> tuple[list[ConfigFile], list[str]]:
    """The configs at these paths, each once, and a message for each file or folder that cannot be read."""
    by_real_path: dict[str, ConfigFile] = {}
    unreadable = []
    for path in paths:
        is_folder = isdir(path)  # noqa: PTH112  Path.is_dir raises on an overlong name
        holds_configs = False
        try:
            files = _files_in(path) if is_folder else [path]
        except OSError as error:
            unreadable.append(f"Cannot read {path}: {error.strerror}. Check the permissions.")
            continue
        for file in files:
            try:
                config_file = read_config_file(file)
            except InputError as error:
                if isinstance(error, NotAConfigError) and (skip_others or is_folder):
                    continue
                unreadable.append(str(error))
            else:
                by_real_path[realpath(file)] = config_file
            holds_configs = True
        if is_folder and not holds_configs and not skip_others:
            unreadable.append(f"{path} holds no config files. Name the files, or the folder that has them.")
    return list(by_real_path.values()), unreadable


def _files_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if file.suffix in _CONFIG_SUFFIXES and file.is_file())


def _reads_the_same(launch: Launch, other: Launch) -> bool:
    return real_paths(launch.files) == real_paths(other.files)


def launch_findings(launch: Launch) -> Iterator[Finding]:
    yield from (finding(rule, fault) for rule, fault in faults(launch))
    plan = launch.plan
    is_a_job_alone = [file.kind for file in launch.files] == [Kind.JOB]
    if plan and is_a_job_alone:
        # A job's overrides are checked as they would be rendered.
        for found in run_findings(plan, script=None):
            yield found._replace(file=launch.files[0].document.name)
