"""Hide secrets: those that a text shows by itself, and those that this process has met in its input."""

import json
import os
import re
import sys
from bisect import bisect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import Any
from urllib.parse import quote, unquote

from ckptlaunch.common.secrets.secret_names import is_secret, looks_random
from ckptlaunch.common.secrets.secret_shapes import Found, find_secrets, folded

HIDDEN = "<hidden>"

_SHORTEST_SOUGHT = 6
_LONGEST_COMMON_WORD = 9
_MOST_LEARNED_FROM = 2**18  # characters of a file, which is far more than any config has
_MOST_FROM_ONE_TEXT = 100  # each is looked for in every line


class _Known:
    """The secrets that are looked for even where nothing marks them, as when a library's error quotes one."""

    def __init__(self) -> None:
        self.values: set[str] = set()
        # Each way in which one may be written, in lower case, with its variable's name.
        self.unmistakable: dict[str, str] = {}
        self.wordlike: dict[str, str] = {}

    def add(self, name: str, value: str) -> None:
        if value in self.values:
            return
        self.values.add(value)
        # A key of several lines, a user with a password or a token with a prefix is also printed in parts.
        parts = (*value.splitlines(), *value.split(":"), *re.findall(r"[A-Za-z0-9]{20,}", value))
        for secret in (value, *filter(looks_random, parts[:_MOST_FROM_ONE_TEXT])):
            is_common = secret.isdigit() or (secret.isalpha() and secret[1:].islower())
            if looks_random(secret):
                self.unmistakable |= dict.fromkeys(_spellings(secret), name)
            elif len(secret) > _LONGEST_COMMON_WORD or (len(secret) >= _SHORTEST_SOUGHT and not is_common):
                self.wordlike |= dict.fromkeys(_spellings(secret), name)

    def add_from(self, text: str) -> None:
        for found in find_secrets(text)[:_MOST_FROM_ONE_TEXT]:
            self.add(found.name, text[found.start : found.end])

    def add_variables(self, variables: Mapping[str, str]) -> None:
        for name, value in variables.items():
            if is_secret(name, value):
                self.add(name, value.strip())
            self.add_from(f"{name}={value}" if name.lower().endswith("proxy") else value)

    def add_arguments(self, words: Sequence[str]) -> None:
        for word, secrets in zip(words, in_arguments(words), strict=True):
            for found in secrets:
                self.add(found.name, word[found.start : found.end])


def _spellings(secret: str) -> set[str]:
    printable = secret.encode(errors="replace").decode()
    escaped = (repr(secret)[1:-1], json.dumps(secret)[1:-1], secret.replace("'", "'\"'\"'"))
    return {folded(each) for each in (secret, *escaped, quote(printable, safe=""), unquote(secret))}


@cache
def _known() -> _Known:
    """Every process starts with those of its own environment and command line, so none can forget them."""
    known = _Known()
    known.add_arguments(sys.argv[1:])
    known.add_variables(os.environ)
    return known


def forget_secrets() -> None:
    _known.cache_clear()


def learn_from(text: str) -> None:
    _known().add_from(text[:_MOST_LEARNED_FROM])


def learn_from_variables(variables: Mapping[str, str]) -> None:
    _known().add_variables(variables)


def learn_from_arguments(words: Sequence[str]) -> None:
    _known().add_arguments(words)


def in_arguments(words: Sequence[str]) -> list[list[Found]]:
    """The secrets in each word of a command line."""
    secrets = [_in_argument(previous, word) for previous, word in pairwise(["", *words])]
    # Several words may mark one, as in `wandb login KEY`.
    line = " ".join(words)
    starts = list(accumulate((len(word) + 1 for word in words), initial=0))
    for found in find_secrets(line):
        number = bisect(starts, found.start) - 1
        start = found.start - starts[number]
        end = min(found.end - starts[number], len(words[number]))
        if looks_random(words[number][start:end]):
            secrets[number].append(found._replace(start=start, end=end))
    return secrets


def _in_argument(previous: str, word: str) -> list[Found]:
    """In a command line a value runs to its word's end, whatever it holds."""
    is_a_flags_value = previous.startswith("-") and "=" not in previous and not word.startswith("--")
    if is_a_flags_value and is_secret(previous, word):
        return [Found(0, len(word), previous.lstrip("-").replace("-", "_").upper())]
    start = 0
    for _ in range(2):  # as in --env=NAME=value
        name, equals, value = word[start:].partition("=")
        start += len(name + equals)
        name_alone = name.lstrip("-+").replace("-", "_").replace(".", "_")
        if name_alone.isidentifier() and is_secret(name, value):
            before_the_next_variable = re.split(r",\s*[A-Z_][A-Z0-9_]*=", value)[0]
            return [
                Found(start, start + len(before_the_next_variable), name_alone.upper()),
                *find_secrets(word),
            ]
        if not name.startswith("-"):
            break
    return list(find_secrets(word))


def _occurrences(text: str, spellings: Mapping[str, str], as_whole_words: bool) -> Iterator[Found]:
    lower = folded(text) if spellings else ""
    for spelling, name in list(spellings.items()):  # another thread may learn one
        start = lower.find(spelling)
        while start >= 0:
            end = start + len(spelling)
            is_in_a_word = lower[start - 1 : start].isalnum() or lower[end : end + 1].isalnum()
            follows_an_escape = lower[start - 2 : start - 1] == "\\"
            if follows_an_escape or not (as_whole_words and is_in_a_word):
                yield Found(start, end, name)
            start = lower.find(spelling, end)


def known_in(text: str) -> list[Found]:
    known = _known()
    return [
        *_occurrences(text, known.unmistakable, as_whole_words=False),
        *_occurrences(text, known.wordlike, as_whole_words=True),
    ]


def begins_a_known_secret(text: str) -> int:
    """How many characters at the end of a text may be the start of a secret whose rest is still to come."""
    known, lower = _known(), folded(text)
    longest = 0
    for spelling in (*known.unmistakable, *known.wordlike):
        sizes = range(min(len(spelling) - 1, len(lower)), longest, -1)
        longest = next((size for size in sizes if lower.endswith(spelling[:size])), longest)
    return longest


def joined(found: Iterable[Found]) -> list[Found]:
    """The places in order, with those that overlap as one."""
    places: list[Found] = []
    for each in sorted(found, key=lambda each: each.start):
        if places and each.start <= places[-1].end:
            places[-1] = places[-1]._replace(end=max(places[-1].end, each.end))
        else:
            places.append(each)
    return places


def _masked(text: str, found: Iterable[Found], position: int = 0) -> str:
    pieces = []
    for place in joined([each for each in found if each.end > position]):
        pieces += [text[position : place.start], HIDDEN]
        position = place.end
    return "".join(pieces) + text[position:]


def _marked_in(text: str) -> list[Found]:
    values = _known().values
    return [
        found for found in find_secrets(text) if found.is_certain or text[found.start : found.end] in values
    ]


def hide(text: str, start: int = 0) -> str:
    """Text for people to read, with a mark in place of each secret. What precedes `start` is only context."""
    return _masked(text, [*_marked_in(text), *known_in(text)], start)


def _beyond_doubt(text: str) -> list[Found]:
    certain = [found for found in find_secrets(text) if found.is_certain]
    return [*certain, *_occurrences(text, _known().unmistakable, as_whole_words=False)]


def hide_within(value: Any, name: str = "") -> Any:
    """Data for JSON, with its secrets hidden. Programs read it, so what only resembles a secret stays."""
    if isinstance(value, Mapping):
        return {hide_within(key): hide_within(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [hide_within(item) for item in value]
    if not isinstance(value, str):
        return value
    if is_secret(name, value) and (looks_random(value) or value in _known().values):
        return HIDDEN
    found = _beyond_doubt(value)
    # The name of a checkpoint's folder is on the disk already, and a resumed run needs it.
    return _masked(value, found) if found and not os.path.lexists(value) else value


def holds_secret(name: str, value: str) -> bool:
    """Whether a variable or a setting is best kept out of files. In doubt it is."""
    with_its_name = f"{name}={value}" if name.lower().endswith("proxy") else value
    return is_secret(name, value) or bool(find_secrets(with_its_name) or known_in(value))


def gives_away(text: str) -> bool:
    """Whether a text holds what can only be a secret."""
    return any(looks_random(text[found.start : found.end]) for found in _beyond_doubt(text))
