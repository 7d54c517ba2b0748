"""Read the files to check, and tell each one's kind from its content."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum, auto
from os.path import realpath
from pathlib import Path
from typing import Any, NamedTuple

from ckptlaunch.common.documents import Document, KeyPath, parse_document, read_text, without_json_comments
from ckptlaunch.common.errors import InputError, nearest
from ckptlaunch.job.schema import KEYS
from ckptlaunch.libraries import accelerate_keys, deepspeed_keys, trainer_keys
from ckptlaunch.libraries.recipes.frameworks import framework_of
from ckptlaunch.libraries.script_arguments import parse_flags

LAUNCH_ARGUMENTS = "accelerate_launch_args"
MAIN_JOB_KEYS = ("model", "mode", "gpus", "gpu_type", "strategy", "seq_len")
OUR_MARK = "Written by ckptlaunch"  # in each script that it renders
_LAUNCH_COMMAND = "\nexec accelerate launch "

# For telling a file's kind from its keys.
_ENOUGH_ARGUMENTS = 3  # training arguments come mixed with the script's own, so a few known ones are enough
_FEW_KEYS = 20  # in a file with fewer, a misspelt key counts as known
_LIKE_A_MISSPELLING = 0.92  # a similarity, from 0 to 1


class Kind(Enum):
    ACCELERATE = auto()
    DEEPSPEED = auto()
    ARGUMENTS = auto()  # the Trainer's, or a framework's recipe; it may have an accelerate_launch_args block
    TRAINER_FSDP = auto()  # the file that the Trainer's fsdp_config names
    JOB = auto()  # a job file, or plan.json
    LAUNCH_SCRIPT = auto()  # our own launch.sh


class ConfigFile(NamedTuple):
    path: Path
    kind: Kind
    document: Document


class NotAConfigError(InputError):
    """The file is of no kind that `check` reads."""


def real_paths(files: Iterable[ConfigFile]) -> set[str]:
    return {realpath(file.path) for file in files}


def read_config_file(path: Path, kind: Kind | None = None) -> ConfigFile:
    """Reads a file. Its kind is told from its content, unless `kind` comes from the file that names it."""
    text = read_text(path)
    if text.startswith("#!"):
        if OUR_MARK not in text:
            raise NotAConfigError(
                f"{path} is a script. Name its config files, and put its arguments after --."
            )
        return ConfigFile(path, Kind.LAUNCH_SCRIPT, _launch_script(text, path))
    document = _parse(without_json_comments(text), str(path))  # so that its other faults are found too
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


def _kind(document: Document) -> Kind | None:
    """Tells a file's kind by a key that only one kind has, and else by most of its keys."""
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
    if framework_of(keys):
        return Kind.ARGUMENTS
    if keys & {"model_type", "architectures", "peft_type", "log_history", "format"}:
        return None  # what a model's folder or a run leaves behind
    return _kind_by_vocabulary(data)


def _kind_by_vocabulary(data: Mapping[str, Any]) -> Kind | None:
    """The kind that knows the most of these keys, if it knows enough of them."""
    arguments = {
        *trainer_keys.TRAINER,
        *trainer_keys.TRL,
        *trainer_keys.REMOVED,
        *trainer_keys.RENAMED_BY_TRL,
    }
    # bf16 and fp16 are switches among training arguments, and sections in a DeepSpeed config.
    sections = {key for key in ("bf16", "fp16") if isinstance(data.get(key), dict)}
    trainer_fsdp = {prefix + key for key in trainer_keys.FSDP_CONFIG for prefix in ("", "fsdp_")}
    vocabularies = {
        Kind.ARGUMENTS: arguments - sections,
        Kind.ACCELERATE: set(accelerate_keys.TOP_LEVEL),
        Kind.DEEPSPEED: {*deepspeed_keys.TOP_LEVEL, *deepspeed_keys.REMOVED},
        Kind.TRAINER_FSDP: trainer_fsdp - {"version"},
    }
    known = {kind: _count_known(list(data), names) for kind, names in vocabularies.items()}
    kind = max(known, key=lambda kind: (known[kind], len(data.keys() & vocabularies[kind])))
    knows_half = 2 * known[kind] >= len(data)
    knows_enough_arguments = kind is Kind.ARGUMENTS and known[kind] >= _ENOUGH_ARGUMENTS
    return kind if knows_half or knows_enough_arguments else None


def _count_known(keys: list[str], names: set[str]) -> int:
    def is_misspelt(key: str) -> bool:
        return len(keys) < _FEW_KEYS and nearest(key, names, _LIKE_A_MISSPELLING) is not None

    return len([key for key in keys if key in names or is_misspelt(key)])


def _is_job(data: Mapping[str, Any]) -> bool:
    """Whether one of a job's main keys is there, and two thirds of all the keys are a job's."""
    spellings = {spelling for name, key in KEYS.items() for spelling in (name, *key.aliases)}
    has_a_main_key = not data.keys().isdisjoint(MAIN_JOB_KEYS)
    job_keys = data.keys() & spellings
    return has_a_main_key and 3 * len(job_keys) >= 2 * len(data)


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
    """Why a strict JSON reader would refuse the file, if it would."""
    try:
        json.loads(document.source.replace("\xa0", " ").rstrip("\x1a"))
    except json.JSONDecodeError as error:
        return error
    except ValueError:  # a number of thousands of digits, which another rule reports
        pass
    return None


def saving_faults(config_file: ConfigFile) -> Iterator[str]:
    """Ways of saving that change no finding here, but that the libraries' own readers refuse."""
    if config_file.kind in (Kind.JOB, Kind.LAUNCH_SCRIPT) or not config_file.path.is_file():
        return
    text = config_file.document.source
    is_json = text.lstrip().startswith("{")
    if not _is_plain_utf8(config_file.path, is_json):
        yield "is not saved as plain UTF-8"
    refused_indent = r"(?m)^ *\xa0" if is_json else r"(?m)^ *[\t\xa0]"  # JSON takes tabs
    if re.search(refused_indent, text):
        yield "is indented with tabs or no-break spaces"


def _is_plain_utf8(path: Path, is_json: bool) -> bool:
    try:
        text = path.read_bytes().decode()
    except (UnicodeDecodeError, OSError):
        return False
    is_utf16 = "\0" in text
    has_refused_mark = is_json and text.startswith("\ufeff")  # YAML's reader takes a byte order mark
    return not is_utf16 and not has_refused_mark
