"""Decide which of the files given belong to one launch, and bring in the files that they name."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from os.path import isfile, normpath, realpath
from pathlib import Path
from typing import Any

from ckptlaunch.check.arguments import json_mapping
from ckptlaunch.check.config_files import LAUNCH_ARGUMENTS, Kind, Source, read_source
from ckptlaunch.check.findings import Config, Setting
from ckptlaunch.check.launch import Launch
from ckptlaunch.common.documents import read_text
from ckptlaunch.common.errors import InputError
from ckptlaunch.job.job_files import read_job_file
from ckptlaunch.libraries.accelerate_keys import INLINE_DEEPSPEED
from ckptlaunch.libraries.zero_settings import section
from ckptlaunch.planning.request import PLANNER
from ckptlaunch.render.checksums import is_as_written, listed

_PARENTS_SEARCHED = 4
# What fms-hf-tuning launches with when a job names no config file and several processes.
_FMS_DEFAULTS = {"use_fsdp": True, "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}


def groups(sources: Sequence[Source]) -> list[list[Source]]:
    """Files of different kinds go together: all of them, else those in one folder. Any others stand alone."""
    if _kinds_differ(sources):
        return [list(sources)]
    folders: dict[str, list[Source]] = {}
    for source in sources:
        folders.setdefault(realpath(source.path.parent), []).append(source)
    return [
        group
        for folder in folders.values()
        for group in ([folder] if _kinds_differ(folder) else [[source] for source in folder])
    ]


def _kinds_differ(sources: Sequence[Source]) -> bool:
    # A preset's folder holds both its job file and the plan made from it.
    kinds = [(source.kind, _is_plan(source)) for source in sources]
    return len(set(kinds)) == len(kinds)


def _is_plan(source: Source) -> bool:
    return source.kind is Kind.JOB and "job" in source.document.data


def launches(group: Sequence[Source], command_line: Config | None, base: Launch) -> Iterator[Launch]:
    """The group's launch, and after it a DeepSpeed file that it would not read. `base` holds the job options."""
    files = {source.kind: source for source in sorted(group, key=_is_plan)}
    launch = _with_our_own_files(replace(base, sources=tuple(group)), files)
    launch = _with_arguments(launch, files, command_line)
    launch = _with_deepspeed(_with_accelerate(launch, files.get(Kind.ACCELERATE)), files.get(Kind.DEEPSPEED))
    yield launch
    if launch.unused_deepspeed:
        yield replace(base, sources=(files[Kind.DEEPSPEED],), deepspeed_file=launch.unused_deepspeed)


def _with_our_own_files(launch: Launch, files: dict[Kind, Source]) -> Launch:
    """Rendered files are read with their whole folder: launch.sh and plan.json say what the others cannot."""
    if not launch.sources:
        return launch
    folder = launch.sources[0].path.parent
    script = read_text(folder / "launch.sh") if isfile(folder / "launch.sh") else ""  # noqa: PTH113
    written = {realpath(folder / name): name for name in listed(script) if (folder / name).is_file()}
    if any(realpath(source.path) in written for source in launch.sources):
        given = {realpath(source.path) for source in launch.sources}
        for source in (read_source(folder / name) for path, name in written.items() if path not in given):
            if files.setdefault(source.kind, source) is source:
                launch = replace(launch, sources=(*launch.sources, source))
        unedited = (
            realpath(source.path) in written
            and is_as_written(source.path.name, source.document.source, script)
            for source in files.values()
        )
        launch = replace(launch, as_planned=all(unedited))
    if Kind.JOB in files:
        launch = replace(launch, described={**launch.described, **_job(files[Kind.JOB])})
    return launch


def _job(source: Source) -> dict[str, Any]:
    job = read_job_file(source.path)
    if not _is_plan(source):
        return job
    # These follow from the other keys, which the files may have changed.
    origins = section(source.document.data, "sources")
    derived = {
        "global_batch",
        "backend",
        *(k for k in ("padded", "master_weights") if origins.get(k) == PLANNER),
    }
    return {key: value for key, value in job.items() if key not in derived}


def _with_arguments(launch: Launch, files: Mapping[Kind, Source], command_line: Config | None) -> Launch:
    order = [Kind.LAUNCH_SCRIPT, Kind.ARGUMENTS]
    if script := files.get(Kind.LAUNCH_SCRIPT):
        # Both hold the same arguments until one is edited, and the edit is what the user means.
        order = order if is_as_written("launch.sh", *[script.document.source] * 2) else order[::-1]
    layers = [Config.of(files[kind].document) for kind in order if kind in files]
    if command_line:
        launch, named = _follow(launch, command_line.at("config"), Kind.ARGUMENTS)
        layers += [*filter(None, [named]), command_line]
    flags = tuple(layer.within(LAUNCH_ARGUMENTS) for layer in layers if LAUNCH_ARGUMENTS in layer.data)
    launch = replace(launch, argument_layers=tuple(layers), launcher_flags=flags)

    pointer, given = launch.argument("fsdp_config"), files.get(Kind.TRAINER_FSDP)
    launch, fsdp = (
        (launch, Config.of(given.document)) if given else _follow(launch, pointer, Kind.TRAINER_FSDP)
    )
    if fsdp:
        data = {"fsdp_config": fsdp.data} | ({} if launch.arguments else {"fsdp": True})
        lines = {("fsdp_config", *path): line for path, line in fsdp.lines.items()}
        launch = replace(launch, argument_layers=(*layers, Config(fsdp.name, data, {(): 1, **lines})))
    return launch


def _with_accelerate(launch: Launch, given: Source | None) -> Launch:
    if given:
        return replace(launch, accelerate=Config.of(given.document))
    pointer = launch.option("config_file")
    several = (launch.gpus or 1) > 1
    if launch.is_fms_job and several and not pointer.given and launch.distributed_type in (None, "FSDP"):
        block = launch.launcher_flags[0]
        defaults = Config(block.name, _FMS_DEFAULTS, {(): block.lines[()]})
        return replace(launch, launcher_flags=(defaults, *launch.launcher_flags))
    launch, config = _follow(launch, pointer, Kind.ACCELERATE)
    return replace(launch, accelerate=config)


def _with_deepspeed(launch: Launch, given: Source | None) -> Launch:
    pointer = launch.argument("deepspeed")
    if json_mapping(pointer.value) is not None:
        return replace(launch, deepspeed_file=launch.nested("deepspeed"))
    if not pointer.value and launch.distributed_type == "DEEPSPEED":
        pointer = launch.option("deepspeed_config_file")
    offered = given and Config.of(given.document)
    if pointer.value:
        found = list(_candidates(pointer))
        if given and (not found or realpath(given.path) in map(realpath, found)):
            return replace(launch, deepspeed_file=offered)
        launch, config = _follow(launch, pointer, Kind.DEEPSPEED)
        return replace(launch, deepspeed_file=config, unused_deepspeed=offered)
    inline = launch.distributed_type == "DEEPSPEED" and any(
        launch.option(key).given for key in INLINE_DEEPSPEED
    )
    if inline or launch.fsdp:
        return replace(launch, unused_deepspeed=offered)
    return replace(launch, deepspeed_file=offered)


def _follow(launch: Launch, pointer: Setting, kind: Kind) -> tuple[Launch, Config | None]:
    if not isinstance(pointer.value, str) or not pointer.value or pointer.value.lstrip().startswith("{"):
        return launch, None
    path = next(_candidates(pointer), None)
    if path is None:
        return replace(launch, missing_files=(*launch.missing_files, pointer)), None
    try:
        source = read_source(path, kind)
    except InputError as error:
        raise InputError(f"{error} ({pointer.key} in {pointer.file} names it.)") from None
    return replace(launch, sources=(*launch.sources, source)), Config.of(source.document)


def _candidates(pointer: Setting) -> Iterator[Path]:
    """The libraries start from the directory of the launch, which is not known, so the likely ones are tried."""
    named, folder = Path(str(pointer.value)), Path(pointer.file).parent
    above = (Path(normpath(folder.joinpath(*[".."] * steps))) for steps in range(1, _PARENTS_SEARCHED + 1))
    paths = (folder / named, named, *(parent / named for parent in above), folder / named.name)
    return (path for path in paths if isfile(path))  # noqa: PTH113  Path.is_file raises on an overlong name
