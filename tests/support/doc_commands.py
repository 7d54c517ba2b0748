"""The commands that the docs show. `make docs` runs this, to write what they print today back into the pages."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

from tests.support.commands import cli
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LEFT_OUT = "..."  # a line that stands for any number of lines
_BLOCK = re.compile(r"(?ms)^```(sh|bash|console)\n(.*?)^```")
_COMMAND = re.compile(r"(?m)^(?:\$ )?(ckptlaunch (?:.*\\\n)*.*)\n")
_ONLY_ASK = ("plan", "compare", "check", "presets", "models", "gpus")
_USERS_OWN = re.compile(r".*\.(py|sh|ya?ml|jsonl?|csv|txt)|[A-Z]{3,}|trl|--(plan|dataset)")


class Shown(NamedTuple):
    page: Path
    typed: str
    output: str  # empty unless it is in a `console` block

    @property
    def words(self):
        """Those after `ckptlaunch`."""
        return shlex.split(self.typed.replace("\\\n", " "), comments=True)[1:]

    @property
    def runs_anywhere(self):
        """Whether it needs no file of the reader's, and trains nothing."""
        return self.words[0] in _ONLY_ASK and not any(map(_USERS_OWN.fullmatch, self.words))

    def matches(self, printed):
        lines = (
            r"(?:.*\n)*?" if line == LEFT_OUT else re.escape(line) + r" *\n"
            for line in self.output.splitlines()
        )
        return re.fullmatch("".join(lines), printed) is not None


def shown_in(page):
    for language, block in _BLOCK.findall(page.read_text()):
        for found in _COMMAND.finditer(block):
            output = re.split(r"(?m)^\$ ", block[found.end() :])[0] if language == "console" else ""
            yield Shown(page, found[1], output)


def refreshed(shown, printed):
    """What is printed now. Where lines are left out, each part that is kept is found again by its first word."""
    if LEFT_OUT not in shown.output.splitlines():
        return printed
    lines, kept = printed.splitlines(), []
    for part in re.split(r"(?m)^(\.\.\.\n)", shown.output):
        if part.strip() in (LEFT_OUT, ""):
            kept.append(part)
            continue
        start = next(at for at, line in enumerate(lines) if line.split()[:1] == part.split()[:1])
        end = start + len(part.splitlines())
        kept += [line.rstrip() + "\n" for line in lines[start:end]]
        lines = lines[end:]
    return "".join(kept)


def main():
    for shown in [
        shown for page in PAGES for shown in shown_in(page) if shown.output and shown.runs_anywhere
    ]:
        printed = cli(*shown.words).stdout
        if not shown.matches(printed):
            old, new = (f"{shown.typed}\n{output}" for output in (shown.output, refreshed(shown, printed)))
            shown.page.write_text(shown.page.read_text().replace(old, new))
            print(f"{shown.page.name}: {shown.typed}")


if __name__ == "__main__":
    main()
