"""Text for the terminal. It reads the same in a pipe and without colour, and users' text is never markup."""

import shlex
import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

_WIDEST = 100
NO_BREAK = "\u2423"  # stands for a space at which a line must not break; rich breaks at U+00A0


class Screen:
    def __init__(self, stderr: bool = False) -> None:
        self.console = Console(stderr=stderr, highlight=False, markup=False, emoji=False)
        self.console.width = min(self.console.width, _WIDEST) if self.console.is_terminal else 80
        self.width = self.console.width
        self.unicode = "utf" in ((sys.stderr if stderr else sys.stdout).encoding or "").lower()

    def line(self, *pieces: str | tuple[str, str], indent: int = 0, hang: int | None = None) -> None:
        """Pieces are text, or (text, style). A long line wraps, with later lines indented by `hang`."""
        hang = indent if hang is None else hang
        text = Text.assemble(
            *(self._plain(p) if isinstance(p, str) else (self._plain(p[0]), p[1]) for p in pieces)
        )
        first, rest = text[: hang - indent], text[hang - indent :]
        for number, part in enumerate(rest.wrap(self.console, max(self.width - hang, 20))):
            part.rstrip()
            part.plain = part.plain.replace(NO_BREAK, " ")
            self.console.print(
                Text.assemble(" " * indent, first if number == 0 else " " * (hang - indent), part),
                soft_wrap=True,
            )

    def command(self, words: Sequence[str]) -> None:
        """Broken only between words, with backslashes, so that it can still be pasted."""
        self.console.print(
            Text("  " + _wrapped([shlex.quote(word) for word in words], self.width), style="bold"),
            soft_wrap=True,
        )

    def table(
        self, headings: Sequence[str], rows: Iterable[Sequence[str | Text]], right: Sequence[int] = ()
    ) -> None:
        from rich.table import Table

        table = Table(box=None, pad_edge=False, header_style="bold")
        for number, heading in enumerate(headings):
            table.add_column(heading, justify="right" if number in right else "left", overflow="fold")
        for row in rows:
            table.add_row(*(Text(self._plain(cell)) if isinstance(cell, str) else cell for cell in row))
        for line in self.console.render_lines(table, pad=False):
            text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
            text.rstrip()
            self.console.print(text, soft_wrap=True)

    def _plain(self, text: str) -> str:
        return text if self.unicode else text.replace("×", "x").replace("→", "->").replace("·", "-")


def _wrapped(words: Sequence[str], width: int) -> str:
    """Shell words on as many lines as they need. Each flag stays beside its value."""
    groups: list[str] = []
    for word in words:
        joins = (
            bool(groups)
            and groups[-1].startswith("--")
            and " " not in groups[-1]
            and not word.startswith("-")
        )
        groups[-1:] = [f"{groups[-1]} {word}"] if joins else [*groups[-1:], word]
    lines = groups[:1]
    for group in groups[1:]:
        lines[-1:] = (
            [f"{lines[-1]} {group}"] if len(lines[-1]) + len(group) < width - 7 else [lines[-1], group]
        )
    return " \\\n    ".join(lines)


def count_text(number: float) -> str:
    for limit, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= 0.9995 * limit:
            return f"{number / limit:.3g}{suffix}"
    return f"{number:.3g}"


def duration_text(seconds: float) -> str:
    for limit, size, unit in ((2 * 86400, 86400, "days"), (2 * 3600, 3600, "hours"), (120, 60, "minutes")):
        if seconds >= limit:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.3g} s"
