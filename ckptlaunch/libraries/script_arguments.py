"""A training script's command line, read as HfArgumentParser reads it, and written back."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from os.path import isfile
from pathlib import Path
from typing import Any, NamedTuple

from ckptlaunch.common.documents import DOCUMENT_SUFFIXES, Document, read_document
from ckptlaunch.common.errors import InputError, shown
from ckptlaunch.libraries.argument_classes import CLASSED
from ckptlaunch.libraries.trainer_table import TAKES_ONE_VALUE

LOCAL_RANK_WORD = "${local_rank}"  # each rank puts its own number there, as under torchrun
_OPTION = re.compile(r"--|-[A-Za-z]")


class Flag(NamedTuple):
    name: str  # with underscores
    values: list[str]
    positions: range  # of all its words


def long_flags(words: Sequence[str]) -> Iterator[Flag]:
    """Each flag that starts with two dashes. Words that belong to none are passed over."""
    for start, word in enumerate(words):
        if not word.startswith("--"):
            continue
        spelling, equals, value = word[2:].partition("=")
        name = spelling.replace("-", "_")
        if equals:
            yield Flag(name, [value], range(start, start + 1))
            continue
        later = (words[position] for position in range(start + 1, len(words)))
        values = list(takewhile(lambda following: not _OPTION.match(following), later))
        if name in TAKES_ONE_VALUE:
            values = values[:1]
        yield Flag(name, values, range(start, start + 1 + len(values)))


def loose_words(words: Sequence[str]) -> list[str]:
    """Names for the words that belong to no long flag. A value may be a secret, so it is named by its place."""
    taken = {position for flag in long_flags(words) for position in flag.positions}
    names = []
    for position, word in enumerate(words):
        follows_short_flag = position > 0 and position - 1 not in taken and _OPTION.match(words[position - 1])
        if position not in taken and _OPTION.match(word):
            names.append(word[:2])
        elif position not in taken and not follows_short_flag:
            names.append(f"argument-{position + 1}")
    return names


def parse_flags(words: Sequence[str]) -> dict[str, Any]:
    """Flags by name. A bare one is true, several values are a list, and the last of a name wins."""
    return {flag.name: _value_of(flag) for flag in long_flags(words)}


def _value_of(flag: Flag) -> Any:
    if not flag.values:
        return True
    return flag.values[0] if len(flag.values) == 1 else flag.values


def is_one_file(words: Sequence[str]) -> bool:
    """Whether the arguments are a single word, which Trainer scripts take as a file in place of any flags."""
    return len(words) == 1 and not words[0].startswith("-")


class ArgumentsFile(NamedTuple):
    document: Document | None = None
    why_unread: str = ""


def read_arguments_file(words: Sequence[str], *, has_library_parser: bool) -> ArgumentsFile:
    """TRL's `--config` file, or the single JSON or YAML file that Trainer scripts accept.

    It may as well be the script's data, or a result that is still to be written, so nothing is refused.
    """
    name = words[0] if is_one_file(words) else parse_flags(words).get("config")
    if not isinstance(name, str) or not name.lower().endswith(DOCUMENT_SUFFIXES):
        return ArgumentsFile()
    if not isfile(name):  # noqa: PTH113  Path.is_file raises on an overlong name, and reading would drain a pipe
        return ArgumentsFile(why_unread=f"There is no file {shown(name)}.")
    try:
        document = read_document(Path(name))
    except InputError as error:
        return ArgumentsFile(why_unread=str(error))
    names_no_argument = bool(document.data) and document.data.keys().isdisjoint(CLASSED)
    return ArgumentsFile(None if names_no_argument and not has_library_parser else document)


def as_flags(arguments: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in arguments.items():
        values = value if isinstance(value, list | tuple) else [value]
        words.append(f"--{name}")
        words += [item if isinstance(item, str) else json.dumps(item) for item in values]
    return words
