"""Decide which of the files given belong to one launch, and bring in the files that they name."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from os.path import isfile, normpath, realpath
from pathlib import Path
from typing import Any

from ckptlaunch.check.config_files import LAUNCH_ARGUMENTS, ConfigFile, Kind, read_config_file, real_paths
from ckptlaunch.check.launch import Launch
from ckptlaunch.common.documents import read_text
from ckptlaunch.common.errors import InputError
from ckptlaunch.common.mappings import json_mapping
from ckptlaunch.job.job_files import read_job_file
from ckptlaunch.libraries.accelerate_keys import INLINE_DEEPSPEED
from ckptlaunch.libraries.configs.settings import Config, Setting
from ckptlaunch.libraries.recipes.frameworks import read_recipe, stock_deepspeed
from ckptlaunch.render.checksums import is_as_written, listed
from ckptlaunch.spec.job_keys import without_derived

_PARENTS_SEARCHED = 4
# What fms-hf-tuning launches with when a job names no config file and several processes.
_FMS_DEFAULTS = {"use_fsdp": True, "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}


def groups(files: Sequence[ConfigFile]) -> list[list[ConfigFile]]:
    """Sorts files into the groups that each make one launch.

    Files of different kinds go together: all of them, else those in one folder. Any others stand alone.
    """
    if _kinds_differ(files):
        return [list(files)]
    by_folder: dict[str, list[ConfigFile]] = {}
    for file in files:
        by_folder.setdefault(realpath(file.path.parent), []).append(file)
    found = []
    for in_a_folder in by_folder.values():
        if _kinds_differ(in_a_folder):
            found.append(in_a_folder)
        else:
            found += [[file] for file in in_a_folder]
    return found


def _kinds_differ(files: Sequence[ConfigFile]) -> bool:
    # A preset's folder holds both its job file and the plan made from it.
    kinds = [(file.kind, _is_plan(file)) for file in files]
    return len(set(kinds)) == len(kinds)


def _is_plan(config_file: ConfigFile) -> bool:
    return config_file.kind is Kind.JOB and "job" in config_file.document.data


def launches(group: Sequence[ConfigFile], command_line: Config | None, base: Launch) -> Iterator[Launch]:
    """The group's launch, and after it a DeepSpeed file that it would not read. `base` holds the job options."""
    files = {file.kind: file for file in sorted(group, key=_is_plan)}  # a plan wins over its job file
    launch = _with_rendered_folder(replace(base, files=tuple(group)), files)
    if Kind.JOB in files:
        launch = replace(launch, job_file={**launch.job_file, **_job(files[Kind.JOB])})
    launch = with_recipe(_with_arguments(launch, files, command_line))
    launch = _with_trainer_fsdp(launch, files.get(Kind.TRAINER_FSDP))
    launch = _with_accelerate(launch, files.get(Kind.ACCELERATE))
    launch = _with_deepspeed(launch, files.get(Kind.DEEPSPEED))
    yield launch
    if launch.unused_deepspeed:
        yield replace(base, files=(files[Kind.DEEPSPEED],), deepspeed_file=launch.unused_deepspeed)


def _with_rendered_folder(launch: Launch, files: dict[Kind, ConfigFile]) -> Launch:
    """If ckptlaunch wrote any of the files, adds the rest of their folder to the launch and to `files`.

    launch.sh and plan.json say what the others cannot.
    """
    if not launch.files:
        return launch
    folder = launch.files[0].path.parent
    script = read_text(folder / "launch.sh") if isfile(folder / "launch.sh") else ""  # noqa: PTH113
    written = {realpath(folder / name): name for name in listed(script) if (folder / name).is_file()}
    given = real_paths(launch.files)
    if given.isdisjoint(written):
        return launch
    others = [read_config_file(folder / name) for path, name in written.items() if path not in given]
    for other in others:
        if other.kind not in files:
            files[other.kind] = other
            launch = replace(launch, files=(*launch.files, other))

    def is_unedited(file: ConfigFile) -> bool:
        return realpath(file.path) in written and is_as_written(file.path.name, file.document.source, script)

    return replace(launch, as_planned=all(map(is_unedited, files.values())))


def _job(config_file: ConfigFile) -> dict[str, Any]:
    """A job file's values. Of a plan's, those are left out that follow from what the other files may have changed."""
    stored = read_job_file(config_file.path)
    values = without_derived(stored.values, stored.origins)
    if _is_plan(config_file):
        values.pop("global_batch", None)
        values.pop("backend", None)
    return values


def _with_arguments(launch: Launch, files: Mapping[Kind, ConfigFile], command_line: Config | None) -> Launch:
    """Adds the training arguments, weakest first, and the launcher's flags that stand among them."""
    order = [Kind.LAUNCH_SCRIPT, Kind.ARGUMENTS]
    if Kind.LAUNCH_SCRIPT in files:
        script = files[Kind.LAUNCH_SCRIPT].document.source
        # Both hold the same arguments until one is edited, and the edit is what the user means.
        if not is_as_written("launch.sh", text=script, launch_script=script):
            order.reverse()
    layers = [Config.of(files[kind].document) for kind in order if kind in files]
    if command_line:
        launch, named = _follow(launch, command_line.at("config"), Kind.ARGUMENTS)
        if named:
            layers.append(named)
        layers.append(command_line)
    flags = tuple(layer.within(LAUNCH_ARGUMENTS) for layer in layers if LAUNCH_ARGUMENTS in layer.data)
    return replace(launch, argument_layers=tuple(layers), launcher_flags=flags)


def with_recipe(launch: Launch) -> Launch:
    """If the arguments are another framework's, puts in their place those that it would give its trainer."""
    own_layers = launch.recipe.layers if launch.recipe else launch.argument_layers
    if launch.is_fms_job or launch.told("trainer") == "custom":
        return launch
    recipe = read_recipe(own_layers, card_has_bf16=launch.gpu is None or launch.gpu.has_bf16)
    if recipe is None:
        return launch
    added_since = launch.argument_layers[1:] if launch.recipe else ()
    return replace(launch, recipe=recipe, argument_layers=(recipe.arguments, *added_since))


def _with_trainer_fsdp(launch: Launch, given: ConfigFile | None) -> Launch:
    """Adds the Trainer's FSDP file, as if its content stood in the fsdp_config argument."""
    fsdp: Config | None
    if given:
        fsdp = Config.of(given.document)
    else:
        launch, fsdp = _follow(launch, launch.argument("fsdp_config"), Kind.TRAINER_FSDP)
    if fsdp is None:
        return launch
    data: dict[str, Any] = {"fsdp_config": fsdp.data}
    if not launch.arguments:
        data["fsdp"] = True  # checked alone, the file is taken to be in use
    lines = {("fsdp_config", *path): line for path, line in fsdp.lines.items()}
    layer = Config(fsdp.name, data, {(): 1, **lines})
    return replace(launch, argument_layers=(*launch.argument_layers, layer))


def _with_accelerate(launch: Launch, given: ConfigFile | None) -> Launch:
    """Adds the accelerate config: the one given, else the one that a flag names."""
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


def _with_deepspeed(launch: Launch, given: ConfigFile | None) -> Launch:
    """Adds the DeepSpeed config that the launch would read, and notes a given one that it would not."""
    pointer = launch.argument("deepspeed")
    if json_mapping(pointer.value) is not None:
        return replace(launch, deepspeed_file=launch.nested("deepspeed"))
    if not pointer.value and launch.distributed_type == "DEEPSPEED":
        pointer = launch.option("deepspeed_config_file")
    offered = Config.of(given.document) if given else None
    if pointer.value:
        found = list(_candidates(pointer))
        if given and (not found or realpath(given.path) in map(realpath, found)):
            return replace(launch, deepspeed_file=offered)
        launch, config = _follow(launch, pointer, Kind.DEEPSPEED)
        if config is None and launch.recipe:
            config = stock_deepspeed(launch.recipe.framework, pointer)
        return replace(launch, deepspeed_file=config, unused_deepspeed=offered)
    has_inline_keys = any(launch.option(key).given for key in INLINE_DEEPSPEED)
    if (launch.distributed_type == "DEEPSPEED" and has_inline_keys) or launch.fsdp:
        return replace(launch, unused_deepspeed=offered)
    return replace(launch, deepspeed_file=offered)


def _follow(launch: Launch, pointer: Setting, kind: Kind) -> tuple[Launch, Config | None]:
    """Reads the file that a setting names. The launch that comes back lists it, or lists it as missing."""
    if not isinstance(pointer.value, str) or not pointer.value or pointer.value.lstrip().startswith("{"):
        return launch, None
    path = next(_candidates(pointer), None)
    if path is None:
        return replace(launch, missing_files=(*launch.missing_files, pointer)), None
    try:
        config_file = read_config_file(path, kind)
    except InputError as error:
        raise InputError(f"{error} ({pointer.key} in {pointer.file} names it.)") from None
    return replace(launch, files=(*launch.files, config_file)), Config.of(config_file.document)


def _candidates(pointer: Setting) -> Iterator[Path]:
    """The files that a setting may mean, the likeliest first.

    The libraries start from the directory of the launch, which is not known.
    """
    named = Path(str(pointer.value))
    folder = Path(pointer.file).parent
    above = (Path(normpath(folder / ("../" * steps))) for steps in range(1, _PARENTS_SEARCHED + 1))
    paths = (folder / named, named, *(parent / named for parent in above), folder / named.name)
    return (path for path in paths if isfile(path))  # noqa: PTH113  Path.is_file raises on an overlong name
