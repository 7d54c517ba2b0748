"""Marks for the parts of a text that only running the script would show.

A mark travels inside ordinary strings, so the known words around it survive. It holds the shell text that it
stands for, in hexadecimal, so that no splitting or quoting can tear it apart.
"""

import re
from collections.abc import Callable

from ckptlaunch.common.secrets.shell_references import shell_lines

_OPEN, _CLOSE = "\ue000", "\ue001"  # from Unicode's private area
_MARK = re.compile(f"{_OPEN}((?:[0-9a-f]{{2}})*){_CLOSE}")
_FIRST_WORD = re.compile(r"(\$\(+|`|<\()\s*([\w./-]*)")


def mark(shell_text: str) -> str:
    return _OPEN + shell_text.encode(errors="replace").hex() + _CLOSE


def is_unresolved(text: str) -> bool:
    return _OPEN in text


def is_one_mark(text: str) -> bool:
    return _MARK.fullmatch(text) is not None


def without_marks(text: str) -> str:
    return _MARK.sub("", text)


def as_written(text: str, spell: Callable[[str], str] = str) -> str:
    """The text with the shell's own words in place of each mark."""
    return _MARK.sub(lambda found: spell(_shell_text(found)), text)


def requoted(quoted_word: str) -> str:
    """For a word that is quoted for a shell: the same, with the shell's own words in place of each mark."""
    if not is_unresolved(quoted_word):
        return quoted_word

    def outside_the_quotes(shell_text: str) -> str:
        name = shell_text.removeprefix("$")
        expansion = f"${{{name}:?}}" if name.isidentifier() else shell_lines([shell_text])[0]
        return f"'\"{expansion}\"'"

    return as_written(quoted_word, outside_the_quotes).removeprefix("''").removesuffix("''")


def unresolved_names(text: str) -> list[str]:
    """A short name for each mark: `$NAME`, or `$(program)` without the program's arguments."""
    return [_short(_shell_text(found)) for found in _MARK.finditer(text)]


def _shell_text(found: re.Match[str]) -> str:
    return as_written(bytes.fromhex(found[1]).decode(errors="replace"))


def _short(shell_text: str) -> str:
    substitution = _FIRST_WORD.match(shell_text)
    return f"$({substitution[2] or '...'})" if substitution else shell_text
