"""A training script's command line, read as HfArgumentParser reads it, and written back."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from ckptlaunch.common.documents import read_document
from ckptlaunch.libraries.trainer_table import TAKES_ONE_VALUE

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
        values = list(takewhile(lambda following: not _OPTION.match(following), words[start + 1 :]))
        if name in TAKES_ONE_VALUE:
            values = values[:1]
        yield Flag(name, values, range(start, start + 1 + len(values)))


def loose_words(words: Sequence[str]) -> list[str]:
    """Names for the words that belong to no long flag. A value may be a secret, so it is named by its place."""
    if is_one_file(words) and arguments_file(words):
        return []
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


def arguments_file(words: Sequence[str]) -> Path | None:
    """TRL's `--config` file, or the single JSON or YAML file that Trainer scripts accept."""
    file = words[0] if is_one_file(words) else parse_flags(words).get("config")
    return Path(file) if isinstance(file, str) and file.endswith((".yaml", ".yml", ".json")) else None


def script_arguments(words: Sequence[str]) -> dict[str, Any]:
    """The arguments in the flags, over those in their file."""
    file = arguments_file(words)
    in_the_file = read_document(file).data if file else {}
    return in_the_file | parse_flags(words)


def as_flags(arguments: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in arguments.items():
        values = value if isinstance(value, list | tuple) else [value]
        words.append(f"--{name}")
        words += [item if isinstance(item, str) else json.dumps(item) for item in values]
    return words
