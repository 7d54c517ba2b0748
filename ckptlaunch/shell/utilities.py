"""What a few plain programs would print. Scripts use them to build paths and to count GPUs."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath

from ckptlaunch.shell.arithmetic import calculated
from ckptlaunch.shell.shell_state import State
from ckptlaunch.shell.unresolved import is_unresolved

_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\", "'": "'"}
_COUNTS_DEVICES = re.compile(r"import torch\s*[;\n]\s*print\(torch\.cuda\.device_count\(\)\)\s*")
_LONGEST_SEQUENCE = 1000


def with_escapes(text: str) -> str:
    return re.sub(r"\\(.)", lambda found: _ESCAPES.get(found[1], found[0]), text)


def printed_by(words: Sequence[str], given: str, state: State, cards: Callable[[], int | None]) -> str | None:
    """The output of a command that reads `given`, or None if it is not known. `cards` counts a node's GPUs."""
    match words:
        case ["echo", "-n", *rest]:
            return " ".join(rest)
        case ["echo", "-e", *rest]:
            return with_escapes(" ".join(rest)) + "\n"
        case ["echo", *rest]:
            return " ".join(rest) + "\n"
        case ["pwd"] | ["pwd", "-P" | "-L"]:
            return state.folder + "\n"
        case ["cat"]:
            return given
    if any(map(is_unresolved, words)):
        return None
    plain = [word for word in words if word != "--"]
    answer = _of_paths(plain, state) or _of_numbers(plain, state) or _of_gpus(plain, state, cards)
    if answer is not None:
        return answer + "\n"
    return None if is_unresolved(given) else _filtered(plain, given)


def _of_paths(words: Sequence[str], state: State) -> str | None:
    match words:
        case ["dirname", path]:
            return str(PurePosixPath(path).parent)
        case ["basename", path]:
            return PurePosixPath(path).name
        case ["basename", path, suffix] if not path.startswith("-"):
            return PurePosixPath(path).name.removesuffix(suffix)
        case ["realpath", path] | ["readlink", "-f", path] if not is_unresolved(state.folder):
            return os.path.realpath(PurePosixPath(state.folder, path))
    return None


def _of_numbers(words: Sequence[str], state: State) -> str | None:
    match words:
        case ["expr", *terms] if all(re.fullmatch(r"\d+|[-+*/%()]", term) for term in terms):
            number = calculated(" ".join(terms), state)
            return None if number is None else str(number)
        case ["seq", first, last] if re.fullmatch(r"[0-9]{1,9} [0-9]{1,9}", f"{first} {last}"):
            numbers = range(int(first), int(last) + 1)
            return "\n".join(map(str, numbers)) if len(numbers) <= _LONGEST_SEQUENCE else None
    return None


def _of_gpus(words: Sequence[str], state: State, cards: Callable[[], int | None]) -> str | None:
    match words:
        case ["nvidia-smi", "-L" | "--list-gpus"]:
            return "\n".join(f"GPU {index}" for index in range(cards() or 0)) or None
        case [_, "-c", program] if _COUNTS_DEVICES.fullmatch(program):
            visible = state.environment().get("CUDA_VISIBLE_DEVICES")
            count = cards() if visible is None else len(visible.split(","))
            return str(count) if count and not is_unresolved(visible or "") else None
    return None


def _filtered(words: Sequence[str], given: str) -> str | None:
    match words:
        case ["wc", "-l"]:
            lines = given.count("\n")
            return f"{lines}\n"
        case ["wc", "-w"]:
            return f"{len(given.split())}\n"
        case ["tr", old, new] if len(with_escapes(old)) == len(with_escapes(new)) == 1:
            return given.replace(with_escapes(old), with_escapes(new))
        case ["awk", *options, program] if program.replace(" ", "") == "{printNF}":
            if "".join(options) == "-F,":
                return "".join(f"{len(line.split(','))}\n" for line in given.splitlines())
    return None
