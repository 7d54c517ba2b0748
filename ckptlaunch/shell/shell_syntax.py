"""A script's syntax tree, from tree-sitter's grammar of bash."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from ckptlaunch.common.errors import InputError

_MOST_REPAIRS = 200
_EXPANSIONS = ("expansion", "command_substitution", "arithmetic_expansion", "process_substitution")
# The parser is shown a copy of the text with these replaced, letter for letter, so that its positions hold.
_STAND_INS = (
    (r"[^\x00-\x7f]", "%"),  # it counts bytes, where Python counts characters
    (r"(?<!\$)\$(?=[A-Za-z0-9_])", "_"),  # it cuts `a/$B-$C/d` into several words
    (r"(?<=`)#(?=[^`\n]*`)", ":"),  # it reads a comment in backticks on to the end of the line
    (r"(\bfor \w+) (?=do\b)", r"\1;"),  # it wants a semicolon in `for x do`
    (r"(?<=\b10)#", "+"),  # it refuses a base before a variable, as in $((10#$N))
    (r"(?<=\s)\\(?=[ \t]+$)", "%"),  # it drops the stray word that a space after a backslash makes
)


class Span(NamedTuple):
    start: int
    end: int


def span_of(node: Node) -> Span:
    return Span(node.start_byte, node.end_byte)


class Source:
    """Shell text with its tree. Text that a script builds and then runs is placed on the line that runs it."""

    def __init__(self, text: str, name: str, run_on_line: int | None = None) -> None:
        self.text, self.name, self._run_on_line = text + "\n", name, run_on_line
        shown = self.text
        for pattern, stand_in in _STAND_INS:
            shown = re.sub(pattern, stand_in, shown, flags=re.MULTILINE)
        self.root = _tree(shown)
        self.expansions: dict[int, Node] = {}  # by where they start
        for node in self._nodes():
            if node.type in _EXPANSIONS:
                written = self.of(node)
                self.expansions[node.end_byte - len(written.lstrip())] = node

    def _nodes(self) -> Iterator[Node]:
        """Every node. An error inside an expansion only leaves that unresolved, and any other is refused."""
        waiting = [(self.root, False)]
        while waiting:
            node, is_inside = waiting.pop()
            if (node.is_error or node.is_missing) and not is_inside:
                raise InputError(
                    f"{self.name}:{self.line(node.start_byte)}: this cannot be read as bash. Look for a quote or "
                    "a block that is not closed, or give ckptlaunch the training command itself."
                )
            yield node
            is_inside |= node.type in (*_EXPANSIONS, "heredoc_body")
            waiting += [(child, is_inside) for child in reversed(node.children)]

    def of(self, node: Node) -> str:
        return self.text[node.start_byte : node.end_byte]

    def line(self, position: int) -> int:
        return self._run_on_line or self.text.count("\n", 0, position) + 1

    def words(self, nodes: Iterable[Node]) -> list[Span]:
        """The words that these nodes make. Two are one word if only a continued line lies between them."""
        spans: list[Span] = []
        for start, end in sorted(span_of(node) for node in nodes if node.type != "comment"):
            if spans and not self.text[spans[-1].end : start].replace("\\\n", ""):
                spans[-1] = Span(spans[-1].start, end)
            else:
                spans.append(Span(start, end))
        return spans


def _tree(text: str) -> Node:
    """After a pipeline of three commands the parser may read on into the next line. A semicolon stops it."""
    letters = bytearray(text.encode())
    for _ in range(_MOST_REPAIRS):
        root = _parser().parse(bytes(letters)).root_node
        end = min(_overrun_ends(root, bytes(letters)), default=None)
        if end is None:
            break
        letters[end] = ord(";")
    return root


def _overrun_ends(root: Node, text: bytes) -> Iterator[int]:
    """Where a command should have ended, as its next word is on another line."""
    waiting = [root]
    while waiting:
        node = waiting.pop()
        waiting += node.children
        if node.type == "command":
            for word, following in pairwise(child for child in node.children if child.type != "comment"):
                if re.search(rb"(?<!\\)\n|#", text[word.end_byte : following.start_byte]):
                    yield word.end_byte


@cache
def _parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))
