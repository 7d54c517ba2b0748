"""Faults of the files themselves, whatever they configure."""

import re

from ckptlaunch.check.config_files import ConfigFile, Kind, json_fault
from ckptlaunch.check.launch import Launch
from ckptlaunch.check.rules.definition import Fault, Faults, rule
from ckptlaunch.common.errors import shown
from ckptlaunch.libraries.configs.settings import Config, Setting


@rule("warning")
def duplicate_key(launch: Launch) -> Faults:
    """A key is set twice, and the first value is lost."""
    for config_file in launch.files:
        for path, first_line, later_line in config_file.document.duplicates:
            yield Fault(
                Setting(path=path, value=None, file=config_file.document.name, line=later_line),
                f"{shown('.'.join(path))} is already set on line {first_line}, and that value is lost.",
                "Keep one.",
            )


@rule("error")
def invalid_json(launch: Launch) -> Faults:
    """A file that is read as JSON has comments, a trailing comma or YAML syntax."""
    for config_file in filter(_is_read_as_json, launch.files):
        document = config_file.document
        if error := json_fault(document):
            yield Fault(
                Setting(path=(), value=None, file=document.name, line=error.lineno),
                f"This is not strict JSON, so loading it fails: {error.msg}.",
                "Use double quotes and lower-case true and false, with no comments or trailing commas.",
            )


def _is_read_as_json(config_file: ConfigFile) -> bool:
    if config_file.kind is Kind.JOB:
        return False
    if config_file.kind in (Kind.DEEPSPEED, Kind.TRAINER_FSDP):
        return True
    # accelerate and the Trainer choose their reader by the file's name.
    looks_like_json = config_file.document.source.lstrip().startswith(("{", "/"))
    return config_file.path.suffix == ".json" and looks_like_json


@rule("warning", repaired_by_run=True)
def missing_file(launch: Launch) -> Faults:
    """A file that a config names is not there, so it was not checked."""
    for pointer in launch.missing_files:
        if launch.recipe and pointer.key == "deepspeed" and launch.deepspeed:
            message = (
                f"{shown(pointer.value)} was not found, so it is taken to be the file of that name that comes with "
                f"{launch.recipe.framework.name}."
            )
            yield Fault(pointer, message, "If you have changed that file, give it to check as well.", "note")
            continue
        yield Fault(
            pointer,
            f"{pointer.key} names {shown(pointer.value)}, which was not found and so not checked. The launch "
            "fails unless that path exists from the directory it starts in.",
            "Correct the path, or give that file to check as well.",
        )


@rule("warning")
def unused_deepspeed_file(launch: Launch) -> Faults:
    """A DeepSpeed file is given beside a launch that would not read it."""
    unused = launch.unused_deepspeed
    if not unused:
        return
    if launch.names_deepspeed_file:
        why = "names another DeepSpeed file"
    elif launch.fsdp:
        why = "uses FSDP"
    else:
        why = "holds its own DeepSpeed settings, which accelerate refuses beside a file"
    yield Fault(
        launch.option("distributed_type"),
        f"This launch {why}. {unused.name} has no effect on it, and was checked alone.",
        "To use that file, name it in deepspeed_config_file and keep the stage and precision in it alone.",
    )


@rule("warning")
def yaml_number_read_as_text(launch: Launch) -> Faults:
    """YAML reads `2e-5` as text, and the Trainer's own parser does not convert it."""
    if launch.trainer == "trl" or launch.recipe:
        return
    for config_file in launch.files:
        document = config_file.document
        is_json = document.source.lstrip().startswith("{")
        if config_file.kind is not Kind.ARGUMENTS or is_json:
            continue
        for setting in Config.of(document).settings():
            written = document.texts[setting.key]
            if isinstance(setting.value, float) and re.fullmatch(r"\d+[eE][-+]?\d+", written):
                yield Fault(
                    setting,
                    f"YAML reads {written} as text, and HfArgumentParser passes that text on.",
                    "Write it with a decimal point and a signed exponent, as in 2.0e-5.",
                )
