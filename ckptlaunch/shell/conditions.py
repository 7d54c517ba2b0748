"""What `[ ... ]`, `[[ ... ]]` and `test` would answer. None stands for an answer that cannot be known."""

import glob
import operator
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from ckptlaunch.shell import patterns
from ckptlaunch.shell.shell_state import State
from ckptlaunch.shell.unresolved import as_written, is_unresolved, without_marks

Truth = bool | None

_COMPARISONS = {
    "-eq": operator.eq,
    "-ne": operator.ne,
    "-lt": operator.lt,
    "-le": operator.le,
    "-gt": operator.gt,
    "-ge": operator.ge,
}
_FILE_TESTS = {"-e": os.path.exists, "-f": os.path.isfile, "-r": os.path.exists, "-d": os.path.isdir}


class Operand(NamedTuple):
    text: str
    pattern: str  # what it matches on the right of ==

    @classmethod
    def literal(cls, text: str) -> "Operand":
        return cls(text, glob.escape(text))


def negated(truth: Truth) -> Truth:
    return None if truth is None else not truth


def any_holds(truths: Sequence[Truth]) -> Truth:
    if True in truths:
        return True
    return None if None in truths else False


def tested(words: Sequence[Operand], state: State) -> Truth:
    texts = [word.text for word in words]
    if "(" in texts:
        return None
    if len(words) > 2 and (parts := _split_at(words, ("||", "-o"))):
        return any_holds([tested(part, state) for part in parts])
    if len(words) > 2 and (parts := _split_at(words, ("&&", "-a"))):
        return negated(any_holds([negated(tested(part, state)) for part in parts]))
    match texts:
        case ["!", _, *_]:
            return negated(tested(words[1:], state))
        case []:
            return False
        case [text] | ["-n", text]:
            return _has_text(text)
        case ["-z", text]:
            return negated(_has_text(text))
        case ["-v", name]:
            return state.items(name) is not None
        case [test, path] if test in _FILE_TESTS:
            # A file that is missing now may be there at the launch.
            return _FILE_TESTS[test](os.path.join(state.folder, path)) or None  # noqa: PTH118
        case [left, sign, right] if not is_unresolved(left + right):
            return _compared(left, sign, words[2])
    return None


def _split_at(words: Sequence[Operand], signs: tuple[str, ...]) -> list[list[Operand]]:
    parts: list[list[Operand]] = [[]]
    for word in words:
        if word.text in signs:
            parts.append([])
        else:
            parts[-1].append(word)
    return parts if len(parts) > 1 else []


def _has_text(text: str) -> Truth:
    is_set_by_slurm = is_unresolved(text) and as_written(text).startswith("$SLURM_")
    if without_marks(text) or is_set_by_slurm:
        return True
    return None if text else False


def _compared(left: str, sign: str, right: Operand) -> Truth:
    if sign in ("=", "==", "!="):
        return patterns.matches(left, right.pattern) == (sign != "!=")
    if sign in _COMPARISONS and all(
        re.fullmatch(r"\s*-?[0-9]{1,18}\s*", each) for each in (left, right.text)
    ):
        return bool(_COMPARISONS[sign](int(left), int(right.text)))
    return None
