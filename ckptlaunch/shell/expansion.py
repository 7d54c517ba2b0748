"""Expand a word as the shell would: its quotes, variables, arithmetic and commands, and then into fields."""

import glob
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from tree_sitter import Node

from ckptlaunch.shell import patterns
from ckptlaunch.shell.arithmetic import calculated
from ckptlaunch.shell.shell_state import State
from ckptlaunch.shell.shell_syntax import Source, Span
from ckptlaunch.shell.unresolved import is_one_mark, is_unresolved, mark, unresolved_names
from ckptlaunch.shell.utilities import with_escapes

_VARIABLE = re.compile(r"\$([A-Za-z_]\w*|[0-9@*#?$!])", re.ASCII)
_FLAT_EXPANSION = re.compile(r"\$\{[^{}]*\}")
_PARAMETER = re.compile(
    r"\$\{(?P<prefix>[#!](?!\}))?(?P<name>\w+|[@*#])(?:\[(?P<index>[^\]]*)\])?"
    r"(?P<operator>:?[-=+?]|##?|%%?|//?|\^\^|,,|:)?",
    re.ASCII,
)
_SINGLE_QUOTED = re.compile(r"'([^']*)'|\$'((?:[^'\\]|\\.)*)'", re.DOTALL)
_ORDINARY = re.compile(r""".[^\\"'$`<]*""", re.DOTALL)
_BRACES = re.compile(r"([\w./=-]*)\{(?:(\d{1,3})\.\.(\d{1,3})|([\w./-]*(?:,[\w./-]*)+))\}([\w./-]*)")
_PATTERN_END = re.compile(r"(?:[^/\\]|\\.)*", re.DOTALL)
_EVERY_ITEM = ("@", "*")


class _Kind(Enum):
    QUOTED = auto()
    BARE = auto()  # its * and ? are patterns
    EXPANDED = auto()  # likewise, and its spaces separate fields
    NEXT_ITEM = auto()  # stands between the items of an array
    NO_ITEMS = auto()  # an empty array, which leaves no field even in quotes


class _Part(NamedTuple):
    text: str
    kind: _Kind


@dataclass(frozen=True, kw_only=True)
class Expander:
    source: Source
    state: Callable[[], State]
    output_of: Callable[[Node], str]  # runs a $(...)
    # A variable that is not set is unresolved, unless this says that the script means it to be empty.
    may_be_unset: Callable[[str], bool] = lambda name: False

    def text(self, span: Span) -> str:
        """One string, as on the right of an assignment."""
        return _joined(self._word(span))

    def document(self, span: Span) -> str:
        """Text in which quotes mean nothing, such as a here-document."""
        return _joined(self._parts(span, quoted=True, has_quotes=False))

    def pattern(self, span: Span) -> str:
        parts = self._parts(span)
        return "".join(glob.escape(text) if kind is _Kind.QUOTED else text for text, kind in parts)

    def fields(self, span: Span) -> list[str]:
        """The arguments that a word becomes."""
        if braces := _BRACES.fullmatch(self.source.text, *span):
            before, first, last, listed, after = braces.groups()
            items = listed.split(",") if listed else range(int(first), int(last) + 1)
            return [f"{before}{item}{after}" for item in items]
        fields = _split(self._word(span), self.state().separators)
        return [name for field in fields for name in self._with_files(field)]

    def _with_files(self, field: list[_Part]) -> list[str]:
        text, folder = "".join(part.text for part in field), self.state().folder
        is_pattern = any("*" in part.text for part in field if part.kind is not _Kind.QUOTED)
        return (is_pattern and sorted(glob.glob(text, root_dir=folder))) or [text]  # noqa: PTH207

    def _word(self, span: Span) -> Iterator[_Part]:
        written = self.source.text[span.start : span.end]
        if written == "~" or written.startswith("~/"):
            yield _Part(self.state().value("HOME") or mark("$HOME"), _Kind.QUOTED)
            span = Span(span.start + 1, span.end)
        yield from self._parts(span)

    def _parts(self, span: Span, *, quoted: bool = False, has_quotes: bool = True) -> Iterator[_Part]:
        text, (position, end) = self.source.text, span
        while position < end:
            node = self.source.expansions.get(position)
            if node is not None and node.end_byte <= end:
                yield from self._expansion(node, Span(position, node.end_byte), quoted)
                position = node.end_byte
            elif found := _FLAT_EXPANSION.match(text, position, end):  # the parser leaves those in a pattern
                yield from self._parameter(Span(*found.span()), quoted)
                position = found.end()
            elif found := _VARIABLE.match(text, position, end):
                yield from self._value(found[1], self._lookup(found[1], None), found[1], quoted)
                position = found.end()
            elif not quoted and (found := _SINGLE_QUOTED.match(text, position, end)):
                yield _Part(found[1] or with_escapes(found[2] or ""), _Kind.QUOTED)
                position = found.end()
            elif text[position] == "\\":
                escaped = text[position + 1 : position + 2]
                stays = quoted and escaped not in ('$`\\"' if has_quotes else "$`\\")
                if escaped != "\n":
                    yield _Part(f"\\{escaped}" if stays else escaped, _Kind.QUOTED)
                position += 2
            elif text[position] == '"' and has_quotes:
                quoted = not quoted
                yield _Part("", _Kind.QUOTED)
                position += 1
            elif text.startswith(("$(", "${", "`"), position):  # the parser has not found its end
                yield _Part(mark(text[position:end]), _Kind.QUOTED)
                return
            elif found := _ORDINARY.match(text, position, end):
                yield _Part(found[0], _Kind.QUOTED if quoted else _Kind.BARE)
                position = found.end()

    def _expansion(self, node: Node, span: Span, quoted: bool) -> Iterator[_Part]:
        if node.type == "expansion":
            yield from self._parameter(span, quoted)
            return
        written = self.source.text[span.start : span.end]
        result = mark(written)
        if written.startswith("$(("):
            expression = self.document(Span(span.start + len("$(("), span.end - len("))")))
            number = calculated(expression, self.state())
            result = result if number is None else str(number)
        elif written.startswith("`#"):
            result = ""
        elif node.type == "command_substitution" and not node.has_error:
            output = self.output_of(node).rstrip("\n")
            result = result if "$(...)" in unresolved_names(output) else output
        yield _expanded(result, quoted)

    def _lookup(self, name: str, index: str | None) -> list[str] | None:
        """The items that a name and an index select, or None if they are not set."""
        state = self.state()
        items = state.items(name)
        if items is None or name in _EVERY_ITEM or index in _EVERY_ITEM:
            return None if items is None else list(items.values())
        if index is not None and index not in items:
            number = calculated(index, state)
            is_unknown = is_unresolved(index) or any(map(is_one_mark, items.values()))
            if is_unknown or (number is not None and number < 0):
                return [mark(f"${name}")]
            index = index if number is None else str(number)
        return [items[index or "0"]] if (index or "0") in items else None

    def _value(self, name: str, items: list[str] | None, index: str | None, quoted: bool) -> Iterator[_Part]:
        if items is None:
            items = [] if self.may_be_unset(name) else [mark(f"${name}")]
        if index != "@":
            yield _expanded(self.state().separators[:1].join(items), quoted)
        elif not items:
            yield _Part("", _Kind.NO_ITEMS)
        else:
            for position, item in enumerate(items):
                if position:
                    yield _Part(" ", _Kind.NEXT_ITEM)
                yield _expanded(item, quoted)

    def _parameter(self, span: Span, quoted: bool) -> Iterator[_Part]:
        """A ${...}, with whatever it does to the value."""
        head = _PARAMETER.match(self.source.text, *span)
        if head is None or head["prefix"] == "!" or (not head["operator"] and head.end() < span.end - 1):
            yield _expanded(mark(self.source.text[span.start : span.end]), quoted)
            return
        name, operator, operand = head["name"], head["operator"] or "", Span(head.end(), span.end - 1)
        index = self.text(Span(*head.span("index"))) if head["index"] else None
        items = self._lookup(name, index)
        index = name if name in _EVERY_ITEM else index
        if operator[-1:] in ("-", "=", "+"):
            yield from self._with_default(name, items, index, operator, operand, quoted)
            return
        if items is None and (head["prefix"] or index in _EVERY_ITEM):
            items = []
        if items is not None and (head["prefix"] or operator.strip(":?") or operator == ":"):
            items = self._edited(items, index, "length" if head["prefix"] else operator, operand)
            items = [mark(f"${name}")] if items is None else items
        yield from self._value(name, items, index, quoted)

    def _with_default(
        self,
        name: str,
        items: list[str] | None,
        index: str | None,
        operator: str,
        operand: Span,
        quoted: bool,
    ) -> Iterator[_Part]:
        is_set = bool("".join(items or ())) if operator.startswith(":") else bool(items)
        is_alternative = operator.endswith("+")
        if is_alternative and is_one_mark("".join(items or ())):
            yield _expanded(mark(f"${name}"), quoted)
        elif is_set != is_alternative:
            yield from self._value(name, items or [], index, quoted)
        else:
            parts = list(self._word(operand))
            if operator.endswith("="):
                self.state().assign(name, _joined(iter(parts)))
            for text, kind in parts:
                yield _expanded(text, quoted) if kind in (_Kind.BARE, _Kind.EXPANDED) else _Part(text, kind)

    def _edited(self, items: list[str], index: str | None, operator: str, operand: Span) -> list[str] | None:
        """The items after an operator that measures, cuts or replaces. None if that cannot be known."""
        is_list = index in _EVERY_ITEM
        if any(is_unresolved(item) or len(item) > patterns.LONGEST_EDITED for item in items):
            return None
        if operator == "length":
            return [str(len(items if is_list else "".join(items)))]
        if operator in ("^^", ",,"):
            return [item.upper() if operator == "^^" else item.lower() for item in items]
        if operator == ":":
            numbers = [calculated(each or "0", self.state()) for each in self.text(operand).split(":")]
            start, size = numbers[0], numbers[1] if len(numbers) > 1 else patterns.LONGEST_EDITED
            if start is None or size is None:
                return None
            if items == list(self.state().arguments[1:]) and is_list:
                items = list(self.state().arguments)  # ${@:1} starts at $1
            return items[start:][:size] if is_list else [items[0][start:][:size]]
        return self._matched(items, operator, operand)

    def _matched(self, items: list[str], operator: str, operand: Span) -> list[str] | None:
        replaces = operator.startswith("/")
        found = _PATTERN_END.match(self.source.text, *operand)
        end = found.end() if replaces and found else operand.end
        pattern = self.pattern(Span(operand.start, end))
        if is_unresolved(pattern) or (replaces and pattern.startswith(("#", "%"))):
            return None
        if not replaces:
            return [patterns.trimmed(item, operator, pattern) for item in items]
        replacement = self.text(Span(end + 1, operand.end))
        return [patterns.replaced(item, pattern, replacement, every=operator == "//") for item in items]


def _expanded(text: str, quoted: bool) -> _Part:
    return _Part(text, _Kind.QUOTED if quoted else _Kind.EXPANDED)


def _joined(parts: Iterator[_Part]) -> str:
    return "".join(part.text for part in parts)


def _split(parts: Iterator[_Part], separators: str) -> Iterator[list[_Part]]:
    fields: list[list[_Part]] = [[]]
    for part in parts:
        if part.kind is _Kind.NEXT_ITEM:
            fields.append([])
        elif part.kind is _Kind.EXPANDED and separators:
            first, *others = re.split(f"[{re.escape(separators)}]+", part.text)
            fields[-1].append(part._replace(text=first))
            fields += [[part._replace(text=other)] for other in others]
        else:
            fields[-1].append(part)
    for field in fields:
        kinds = {part.kind for part in field}
        is_quoted_emptiness = _Kind.QUOTED in kinds and _Kind.NO_ITEMS not in kinds
        if is_quoted_emptiness or any(part.text for part in field):
            yield field
