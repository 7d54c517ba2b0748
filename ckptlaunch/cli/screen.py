"""Text for the terminal. It reads the same in a pipe and without colour, and users' text is never markup."""

import sys
from collections.abc import Iterable, Sequence

import click
from rich.console import Console
from rich.text import Text

from ckptlaunch.common.secrets import hide
from ckptlaunch.common.secrets.hiding_streams import print_command

_WIDEST = 100
_PIPE_WIDTH = 80
_NARROWEST_TEXT = 20  # however deep the indent
NO_BREAK = "\u2423"  # stands for a space at which a line must not break; rich breaks at U+00A0

_COMMAND_MARGIN = 7  # columns for the indent, a space between words, and the backslash
_ROUNDS_TO_ONE = 0.9995  # at three significant digits
_CENT = 0.01
_MINUTE = 60
_HOUR = 60 * _MINUTE
_DAY = 24 * _HOUR

Piece = str | tuple[str, str]  # text, or (text, style)


class Screen:
    def __init__(self, stderr: bool = False) -> None:
        self.console = Console(stderr=stderr, highlight=False, markup=False, emoji=False)
        self.console.width = min(self.console.width, _WIDEST) if self.console.is_terminal else _PIPE_WIDTH
        self.width = self.console.width
        stream = sys.stderr if stderr else sys.stdout
        self.unicode = "utf" in (stream.encoding or "").lower()

    def line(self, *pieces: Piece, indent: int = 0, hang: int | None = None) -> None:
        """Prints the pieces as one line. If it wraps, the later lines are indented by `hang`."""
        hang = indent if hang is None else hang
        text = Text.assemble(*map(self._plain_piece, pieces))
        label_width = hang - indent
        label = text[:label_width]
        rest = text[label_width:]
        # A path that is cut in two cannot be copied.
        longest_path = max((len(word) for word in rest.plain.split() if "/" in word), default=0)
        parts = rest.wrap(self.console, max(self.width - hang, _NARROWEST_TEXT, longest_path))
        for number, part in enumerate(parts):
            part.rstrip()
            part.plain = part.plain.replace(NO_BREAK, " ")
            start = label if number == 0 else " " * label_width
            self.console.print(Text.assemble(" " * indent, start, part), soft_wrap=True)

    def command(self, words: Sequence[str]) -> None:
        """Prints a command, broken only between words and with backslashes, so that it can still be pasted."""
        print_command(words, stderr=self.console.stderr, lay_out=self.command_text)

    def command_text(self, shell_words: Sequence[str]) -> str:
        text = f"  {_wrapped(shell_words, self.width)}"  # rich would turn a tab in it into spaces
        return click.style(text, bold=True) if self.console.color_system else text

    def table(
        self,
        headings: Sequence[str],
        rows: Iterable[Sequence[str | Text]],
        right: Sequence[int] = (),
        indent: int = 0,
    ) -> None:
        """Prints a table. `right` lists the columns, counted from 0, that are aligned to the right.

        `indent` sets the rows in from their heading, with every line of a cell that wraps.
        """
        from rich.padding import Padding
        from rich.table import Table

        table = Table(box=None, pad_edge=False, header_style="bold")
        for number, heading in enumerate(headings):
            table.add_column(heading, justify="right" if number in right else "left", overflow="fold")
        for row in rows:
            first, *others = (Text(self._plain(cell)) if isinstance(cell, str) else cell for cell in row)
            table.add_row(Padding(first, (0, 0, 0, indent)) if indent else first, *others)
        for line in self.console.render_lines(table, pad=False):
            text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
            text.rstrip()
            self.console.print(text, soft_wrap=True)

    def _plain_piece(self, piece: Piece) -> Piece:
        if isinstance(piece, str):
            return self._plain(piece)
        text, style = piece
        return self._plain(text), style

    def _plain(self, text: str) -> str:
        """The text in ASCII signs, if the stream has no others. Secrets go now, before a line break splits one."""
        text = hide(text)
        return text if self.unicode else text.replace("×", "x").replace("→", "->").replace("·", "-")


def _wrapped(words: Sequence[str], width: int) -> str:
    """Shell words on as many lines as they need. Each flag stays beside its value."""
    lines: list[str] = []
    for group in _flags_with_values(words):
        if lines and len(lines[-1]) + len(group) < width - _COMMAND_MARGIN:
            lines[-1] += f" {group}"
        else:
            lines.append(group)
    return " \\\n    ".join(lines)


def _flags_with_values(words: Sequence[str]) -> list[str]:
    groups: list[str] = []
    for word in words:
        previous = groups[-1] if groups else ""
        follows_a_bare_flag = previous.startswith("--") and " " not in previous
        if follows_a_bare_flag and not word.startswith("-"):
            groups[-1] += f" {word}"
        else:
            groups.append(word)
    return groups


def count_text(number: float) -> str:
    """A count in three digits and a suffix, such as 8.03B."""
    for limit, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= _ROUNDS_TO_ONE * limit:
            return f"{number / limit:.3g}{suffix}"
    return f"{number:.3g}"


def money_text(amount: float) -> str:
    """An amount in the currency of the user's price, which is not known. A small one keeps its cents."""
    if amount < _CENT:
        return f"under {_CENT}"
    return f"{amount:,.0f}" if amount >= 100 else f"{amount:.2f}"


def duration_text(seconds: float) -> str:
    """A duration in the largest unit of which it has two or more."""
    for size, unit in ((_DAY, "days"), (_HOUR, "hours"), (_MINUTE, "minutes")):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.3g} s"
