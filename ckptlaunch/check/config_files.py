"""Read the files to check, and tell each one's kind from its content."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from ckptlaunch.common.documents import Document, KeyPath, parse_document, read_text
from ckptlaunch.common.errors import InputError, nearest
from ckptlaunch.job.schema import KEYS
from ckptlaunch.libraries import accelerate_keys, deepspeed_keys, trainer_keys
from ckptlaunch.libraries.script_arguments import parse_flags

LAUNCH_ARGUMENTS = "accelerate_launch_args"
_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*+"?)|(?<!:)//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_LAUNCH_COMMAND = "\nexec accelerate launch "


class Kind(Enum):
    ACCELERATE = auto()
    DEEPSPEED = auto()
    ARGUMENTS = auto()  # with or without an accelerate_launch_args block
    TRAINER_FSDP = auto()  # the file that the Trainer's fsdp_config names
    JOB = auto()  # a job file, or plan.json
    LAUNCH_SCRIPT = auto()  # our own launch.sh


class ConfigFile(NamedTuple):
    path: Path
    kind: Kind
    document: Document


class NotAConfigError(InputError):
    """The file is of no kind that `check` reads."""


def read_config_file(path: Path, kind: Kind | None = None) -> ConfigFile:
    """`kind` is for a file that another names, and so says what it is."""
    text = read_text(path)
    if text.startswith("#!"):
        if "Written by ckptlaunch" not in text:
            raise NotAConfigError(
                f"{path} is a script. Name its config files, and put its arguments after --."
            )
        return ConfigFile(path, Kind.LAUNCH_SCRIPT, _launch_script(text, path))
    document = _parse(_without_comments(text), str(path))
    document.source = text
    kind = kind or _kind(document)
    if kind is None:
        what = "holds no accelerate, DeepSpeed or training settings" if document.data else "is empty"
        raise NotAConfigError(f"{path} {what}. Is it the right file?")
    return ConfigFile(path, kind, document)


def _parse(text: str, name: str) -> Document:
    try:
        return parse_document(text, name)
    except InputError:
        if "\n\t" not in text:
            raise
        # A tab typed among lines that accelerate indented stands for its two spaces.
        return parse_document(text.expandtabs(2), name)


def _without_comments(text: str) -> str:
    """JSON with comments is read as it was meant, so that its other faults are found too."""
    if not text.lstrip().startswith(("{", "//", "/*")):
        return text
    return _STRING_OR_COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)


def _kind(document: Document) -> Kind | None:
    data = document.data
    keys = data.keys()
    if not data:
        return Kind.ARGUMENTS if "{}" in document.source else None
    if LAUNCH_ARGUMENTS in keys:
        return Kind.ARGUMENTS
    if keys & {"distributed_type", "compute_environment"}:
        return Kind.ACCELERATE
    if keys & {"zero_optimization", "train_micro_batch_size_per_gpu"}:
        return Kind.DEEPSPEED
    if {"format", "job"} <= keys or _is_job(data):
        return Kind.JOB
    if keys & {"model_type", "architectures", "peft_type", "log_history", "format"}:
        return None  # what a model's folder or a run leaves behind
    arguments = {
        *trainer_keys.TRAINER,
        *trainer_keys.TRL,
        *trainer_keys.REMOVED,
        *trainer_keys.RENAMED_BY_TRL,
    }
    # bf16 and fp16 are switches among training arguments, and sections in a DeepSpeed config.
    sections = {key for key in ("bf16", "fp16") if isinstance(data.get(key), dict)}
    vocabularies = {
        Kind.ARGUMENTS: arguments - sections,
        Kind.ACCELERATE: set(accelerate_keys.TOP_LEVEL),
        Kind.DEEPSPEED: {*deepspeed_keys.TOP_LEVEL, *deepspeed_keys.REMOVED},
        Kind.TRAINER_FSDP: {prefix + key for key in trainer_keys.FSDP_CONFIG for prefix in ("", "fsdp_")}
        - {"version"},
    }
    known = {kind: _known(list(keys), names) for kind, names in vocabularies.items()}
    kind = max(known, key=known.__getitem__)
    # Training arguments come mixed with the script's own, so a few known ones are enough.
    return kind if 2 * known[kind] >= len(keys) or (kind is Kind.ARGUMENTS and known[kind] >= 3) else None


def _known(keys: list[str], names: set[str]) -> int:
    return sum(
        key in names or (len(keys) < 20 and nearest(key, names, 0.92) not in (None, key)) for key in keys
    )


def _is_job(data: Mapping[str, Any]) -> bool:
    spellings = {spelling for name, key in KEYS.items() for spelling in (name, *key.aliases)}
    ours = data.keys() & {"model", "mode", "gpus", "gpu_type", "strategy", "seq_len"}
    return bool(ours) and 3 * len(data.keys() & spellings) >= 2 * len(data)


def _launch_script(text: str, path: Path) -> Document:
    """Reads our launch.sh into the shape of a job file with an accelerate_launch_args block."""
    from_the_command_on = text.partition(_LAUNCH_COMMAND)[2]
    command = from_the_command_on.replace("\\\n", " ").partition("\n")[0]
    before_the_script, _, after_the_script = command.partition('"$@"')
    try:
        launcher_flags = parse_flags(shlex.split(before_the_script))
        arguments = parse_flags(shlex.split(after_the_script))
    except ValueError as error:
        raise InputError(f"{path}: cannot read the accelerate command: {error}. Fix its quotes.") from None
    launcher = {name: _without_shell_variables(value) for name, value in launcher_flags.items()}
    lines: dict[KeyPath, int] = {}
    for number, line in enumerate(text.split("\n"), start=1):
        for name in re.findall(r"--(\w+)", line):
            key_path = (LAUNCH_ARGUMENTS, name) if name in launcher else (name,)
            lines[key_path] = number
    variables = dict.fromkeys(re.findall(r"(?m)^export (\w+)=", text), "")
    data = {**arguments, LAUNCH_ARGUMENTS: launcher, "env": variables}
    return Document(name=str(path), source=text, data=data, lines=lines)


def _without_shell_variables(value: Any) -> Any:
    """A flag's value, with a path made relative to launch.sh. None if only the shell can tell it."""
    if value is True:
        return value
    text = str(value).replace("$here/", "")
    return None if "$" in text else text


def json_fault(document: Document) -> json.JSONDecodeError | None:
    try:
        json.loads(document.source.replace("\xa0", " ").rstrip("\x1a"))
    except json.JSONDecodeError as error:
        return error
    except ValueError:  # a number of thousands of digits, which another rule reports
        pass
    return None


def saving_faults(config_file: ConfigFile) -> Iterator[str]:
    """Ways of saving that change no finding here, but that the libraries' own readers refuse."""
    text = config_file.document.source
    is_json = text.lstrip().startswith("{")
    if config_file.kind in (Kind.JOB, Kind.LAUNCH_SCRIPT) or not config_file.path.is_file():
        return
    try:
        plain = config_file.path.read_bytes().decode()
    except (UnicodeDecodeError, OSError):
        plain = "\0"
    if "\0" in plain or (is_json and plain.startswith("\ufeff")):
        yield "is not saved as plain UTF-8"
    if re.search(r"(?m)^ *\xa0" if is_json else r"(?m)^ *[\t\xa0]", text):
        yield "is indented with tabs or no-break spaces"
