"""Shell text in which a variable stands for each secret. Unlike a mark, that cannot be mistaken for the value."""

import re
import shlex
from collections.abc import Iterable, Sequence
from itertools import pairwise

from ckptlaunch.common.secrets.secret_filter import in_argument, joined, known_in
from ckptlaunch.common.secrets.secret_shapes import Found, find_secrets


class _Variables:
    """Gives each secret of one command a variable of its own."""

    def __init__(self) -> None:
        self._by_secret: dict[str, str] = {}

    def reference(self, text: str, found: Found) -> str:
        """The shell stops at it unless the variable is set."""
        secret = text[found.start : found.end]
        if secret not in self._by_secret:
            name = found.name if re.fullmatch(r"[A-Za-z_]\w*", found.name, re.ASCII) else "SECRET"
            is_taken = name in self._by_secret.values()
            self._by_secret[secret] = f"{name}_{len(self._by_secret) + 1}" if is_taken else name
        return f"${{{self._by_secret[secret]}:?}}"


def shell_words(words: Sequence[str]) -> list[str]:
    """The words of a command, quoted for a shell."""
    variables = _Variables()
    return [
        _quoted(word, [*in_argument(previous, word), *known_in(word)], variables)
        for previous, word in pairwise(["", *words])
    ]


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
    variables = _Variables()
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
