"""Shell text in which a variable stands for each secret. Unlike a mark, that cannot be mistaken for the value."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, count

from ckptlaunch.common.secrets.secret_filter import holds_secret, in_arguments, joined, known_in
from ckptlaunch.common.secrets.secret_shapes import Found, find_secrets


class _Variables:
    """Gives each secret of one command a variable of its own, and none that holds something else."""

    def __init__(self, taken: Mapping[str, str]) -> None:
        self._values = dict(taken)

    def reference(self, text: str, found: Found) -> str:
        """The shell stops at it unless the variable is set."""
        secret = text[found.start : found.end]
        stem = found.name if re.fullmatch(r"[A-Za-z_]\w*", found.name, re.ASCII) else "SECRET"
        names = chain([stem], (f"{stem}_{number}" for number in count(2)))
        name = next(name for name in names if self._values.setdefault(name, secret) == secret)
        return f"${{{name}:?}}"


def assignment(name: str, value: str) -> str:
    """As it would be typed. A secret is taken from the shell's own variable."""
    return f'{name}="${{{name}:?}}"' if holds_secret(name, value) else f"{name}={shlex.quote(value)}"


def shell_words(words: Sequence[str], variables: Mapping[str, str]) -> list[str]:
    """The words of a command, quoted for a shell, after those that set its variables."""
    references = _Variables({**os.environ, **variables})
    quoted = [
        _quoted(word, [*secrets, *known_in(word)], references)
        for word, secrets in zip(words, in_arguments(words), strict=True)
    ]
    return [*(assignment(name, value) for name, value in variables.items()), *quoted]


def _quoted(word: str, secrets: Iterable[Found], variables: _Variables) -> str:
    pieces, position = [], 0
    for found in joined(secrets):
        before = word[position : found.start]
        pieces += [before and shlex.quote(before), f'"{variables.reference(word, found)}"']
        position = found.end
    rest = word[position:]
    return "".join(pieces) + (shlex.quote(rest) if rest or not pieces else "")


def shell_lines(lines: Iterable[str]) -> list[str]:
    """Lines of shell that do the same once the variables are set."""
    variables = _Variables({})
    return [_rewritten(line, variables) for line in lines]


def _rewritten(line: str, variables: _Variables) -> str:
    secrets = [*find_secrets(line), *known_in(line)]
    rewritten, position = "", 0
    for found in joined(secrets):
        rewritten += line[position : found.start]
        reference = variables.reference(line, found)
        spellings = {"": f'"{reference}"', '"': reference, "'": f"'\"{reference}\"'"}
        rewritten += spellings[_open_quote(rewritten)]
        position = found.end
    return rewritten + line[position:]


def _open_quote(start_of_line: str) -> str:
    without_closed_ones = re.sub(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*"|(['"]).*""", r"\1", start_of_line)
    return without_closed_ones[-1] if without_closed_ones.endswith(("'", '"')) else ""
