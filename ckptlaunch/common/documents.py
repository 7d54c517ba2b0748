"""Read YAML and JSON as people save them, within limits, remembering the line of every key.

Valid JSON is read as JSON, and anything else as YAML. The tree is built value by value, so that depth
and alias expansion are refused as they are met, before they cost time or memory.
"""

import codecs
import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ckptlaunch.common.errors import InputError, shown
from ckptlaunch.common.secrets import learn_from
from ckptlaunch.common.units import MIB

DOCUMENT_SUFFIXES = (".yaml", ".yml", ".json")
MAX_BYTES = 4 * MIB  # of a file, and of its text with every alias expanded
MAX_DEPTH = 64
MAX_VALUES = 100_000  # with every alias expanded

_TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels. Flatten it"

KeyPath = tuple[str, ...]

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NOT_FINITE = {".inf": math.inf, "+.inf": math.inf, "-.inf": -math.inf, ".nan": math.nan}
_INTEGER = re.compile(r"[-+]?\d[\d_]{0,30}")
_HEXADECIMAL = re.compile(r"[-+]?0x[0-9a-fA-F]{1,16}")
_FLOAT = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE](-\d{1,3}|\+?\d{1,2}))?")
_LONGEST_FLOAT = 63  # characters
_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[{}\[\]]|[^\s,:{}\[\]]+')
_STRAY_NO_BREAK_SPACE = re.compile(r"(^|^-|:)\xa0|\xa0(#|$)")  # in an unquoted scalar
_JSON_ESCAPE = r"(?P<pair>\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})|\\."
_LIKE_JSON = re.compile(r"(?:\s++|#.*+)*+(\{|//|/\*)")  # after any of YAML's comments
_STRING_OR_COMMENT = re.compile(
    r'"(?:[^"\\\n]|\\.)*+"?|(?m:^)#[^\n]*|(?P<comment>(?<!:)//[^\n]*|/\*.*?(?:\*/|\Z))', re.DOTALL
)
_DOS_END_OF_FILE = "\x1a"


@dataclass
class Document:
    """A file's mapping. `data` has typed values; `texts` is the same tree with scalars as written."""

    name: str
    source: str
    data: dict[str, Any] = field(default_factory=dict)
    texts: dict[str, Any] = field(default_factory=dict)
    lines: dict[KeyPath, int] = field(default_factory=dict)
    duplicates: list[tuple[KeyPath, int, int]] = field(default_factory=list)  # key, first line, later line

    def line(self, path: KeyPath) -> int:
        """The line of a key, or of its nearest parent when the key is absent."""
        while path and path not in self.lines:
            path = path[:-1]
        return self.lines.get(path, 1)


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Name the file inside it.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except ValueError:
        raise InputError(f"{shown(str(path))} cannot be a file's name. Check the path.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES // MIB} MiB. Is it the right file?")
    return content


def read_text(path: Path) -> str:
    """A file's text, in whichever encoding and with whichever line endings it was saved."""
    text = _decode(read_bytes(path)).replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise InputError(f"{path} is not a text file. Save it as UTF-8 text.")
    return text


def _decode(content: bytes) -> str:
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if content.startswith(mark)), None)
    starts_like_utf16 = len(content) > 1 and content[:2].count(0) == 1  # an ASCII letter beside a zero
    if encoding is None and starts_like_utf16:
        encoding = "utf-16-be" if content[0] == 0 else "utf-16-le"
    try:
        return content.decode(encoding or "utf-8")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


def read_document(path: Path) -> Document:
    return parse_document(read_text(path), str(path))


def parse_document(text: str, name: str) -> Document:
    learn_from(text)  # a message may quote a value without its key
    body = text.rstrip(_DOS_END_OF_FILE)
    if _is_json(body):
        return _read_json(body, Document(name, text))
    try:
        return _read_respacing(body, name, text)
    except InputError:
        refuse_known_mistakes(body, name)
        raise


def refuse_known_mistakes(text: str, name: str) -> None:
    """For text that a parser has refused. A parser takes these mistakes for something else, and blames that."""
    if not text.strip():
        raise InputError(f"{name} is empty. Save or download it again.") from None
    if text.lstrip().startswith("```"):
        raise InputError(f"{name} starts with a Markdown fence. Remove the lines of ```.") from None
    if not _LIKE_JSON.match(text):
        return
    if comment := next((found for found in _STRING_OR_COMMENT.finditer(text) if found["comment"]), None):
        line = text.count("\n", 0, comment.start()) + 1
        raise InputError(
            f"{name}:{line}: this line has a comment, which JSON does not allow. Remove it."
        ) from None


def without_json_comments(text: str) -> str:
    """Takes the comments out of JSON, and leaves every key on its line."""
    if not _LIKE_JSON.match(text):
        return text
    return _STRING_OR_COMMENT.sub(
        lambda found: "\n" * found[0].count("\n") if found["comment"] else found[0], text
    )


def _read_respacing(body: str, name: str, text: str) -> Document:
    try:
        return _read_yaml(body, Document(name, text))
    except _SpacingError:
        # YAML forbids tabs in indentation, and text pasted from a web page has no-break spaces.
        respaced = re.sub(
            r"(?m)^ *\t[ \t]*", lambda indent: indent[0].expandtabs(4), body.replace("\xa0", " ")
        )
        return _read_yaml(respaced, Document(name, text))


class _SpacingError(InputError):
    """Other white space may make the text valid."""


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_int=str)
    except (ValueError, RecursionError):
        return False
    return True


def _read_json(text: str, document: Document) -> Document:
    """Walks text that is known to be valid, since the json module keeps neither lines nor numbers as written."""
    builder = _Builder(document)
    counted_to = 0
    for found in _JSON_TOKEN.finditer(text):
        builder.line += text.count("\n", counted_to, found.start())
        counted_to = found.start()
        token = found[0]
        if token in ("{", "["):
            builder.start(dict if token == "{" else list)
        elif token in ("}", "]"):
            builder.end()
        else:
            data = _JSON_SCALAR.decode(token)
            builder.scalar(data, data if isinstance(data, str) else token)
    return document


def _read_yaml(text: str, document: Document) -> Document:
    import yaml  # a tenth of `plan`'s time, which a job given in flags need not pay

    name = document.name
    builder = _Builder(document)
    if _LIKE_JSON.match(text):
        text = re.sub(_JSON_ESCAPE, _as_yaml_escape, text)
    try:
        for event in yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            _take_yaml_event(builder, event)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        if "nesting depth" in str(error.problem):  # the scanner reads ahead, and may meet its own limit first
            raise InputError(f"{name}:{line}: {_TOO_DEEP}.") from None
        raise _SpacingError(
            f"{name}:{line}: not valid YAML or JSON: {error.problem}. Fix that line."
        ) from None
    except (yaml.YAMLError, UnicodeError):
        raise InputError(f"{name} holds control characters. Save it as plain UTF-8 text.") from None
    return document


def _take_yaml_event(builder: "_Builder", event: Any) -> None:
    builder.line = event.start_mark.line + 1
    kind = type(event).__name__
    if kind in ("MappingStartEvent", "SequenceStartEvent"):
        builder.start(dict if kind == "MappingStartEvent" else list, event.anchor)
    elif kind in ("MappingEndEvent", "SequenceEndEvent"):
        builder.end()
    elif kind == "AliasEvent":
        builder.alias(event.anchor)
    elif kind == "ScalarEvent":
        is_plain = not event.style  # neither quoted nor a block
        if is_plain and "\xa0" in event.value and _STRAY_NO_BREAK_SPACE.search(event.value):
            raise _SpacingError(
                f"{builder.document.name}:{builder.line}: this line has a no-break space. Type a plain one."
            )
        is_text = event.tag.endswith(":str") if event.tag else not is_plain
        data = event.value if is_text else typed(event.value)
        builder.scalar(data, event.value, event.anchor, merges=is_plain and data == "<<")


def _as_yaml_escape(escape: re.Match[str]) -> str:
    """Respells a surrogate pair, which is how JSON escapes an emoji and which YAML refuses."""
    if not escape["pair"]:
        return escape[0]
    character = json.loads(f'"{escape[0]}"')
    return f"\\U{ord(character):08x}"


def typed(text: str) -> Any:
    """What an unquoted scalar means."""
    lower = text.lower()
    if lower in ("", "~", "null"):
        return None
    if lower in _BOOLEANS:
        return _BOOLEANS[lower]
    if lower in _NOT_FINITE:
        return _NOT_FINITE[lower]
    if _INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    if _HEXADECIMAL.fullmatch(text):
        return int(text, 16)
    return float(text.replace("_", "")) if len(text) <= _LONGEST_FLOAT and _FLOAT.fullmatch(text) else text


_JSON_SCALAR = json.JSONDecoder(parse_int=typed)  # int() refuses thousands of digits


@dataclass
class _Node:
    """A scalar, a list or a mapping."""

    data: Any  # with typed values
    text: Any  # with values as written
    size: int = 1  # the values in it, itself included
    characters: int = 0  # in all its scalars
    depth: int = 0  # the levels in it
    path: KeyPath = ()
    anchor: str | None = None
    merges: bool = False  # it is YAML's << key; or, in an open mapping, the waiting key is
    key: str | None = None  # in an open mapping, the key that waits for its value


class _Builder:
    """Fills a Document from a parser's values."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.open: list[_Node] = []  # the lists and mappings that have not ended, outermost first
        self.anchors: dict[str, _Node] = {}
        self.values = 0
        self.characters = 0
        self.line = 1

    def start(self, kind: type, anchor: str | None = None) -> None:
        node = _Node(data=kind(), text=kind(), depth=1, path=self._next_path(), anchor=anchor)
        self._count(node)
        self.open.append(node)

    def end(self) -> None:
        self._place(self.open.pop())

    def scalar(self, data: Any, text: str, anchor: str | None = None, *, merges: bool = False) -> None:
        written = None if data is None else text
        node = _Node(data=data, text=written, characters=len(text), anchor=anchor, merges=merges)
        self._count(node)
        self._place(node)

    def alias(self, anchor: str) -> None:
        node = self.anchors.get(anchor)
        if node is None:
            raise self._error(f"*{anchor} names no finished anchor. Quote it if it is text")
        self._count(node)
        self._place(node)

    def _next_path(self) -> KeyPath:
        """Where the next value goes: under the waiting key, or at a list's next index."""
        if not self.open:
            return ()
        parent = self.open[-1]
        return (*parent.path, parent.key or str(len(parent.data)))

    def _count(self, node: _Node) -> None:
        """Holds the document to the limits as it grows."""
        self.values += node.size
        self.characters += node.characters
        if self.values > MAX_VALUES:
            raise self._error(
                f"over the limit of {MAX_VALUES:,} values once aliases are expanded. Trim the file"
            )
        if self.characters > MAX_BYTES:
            raise self._error(
                f"over the limit of {MAX_BYTES // MIB} MiB once aliases are expanded. Trim the file"
            )
        if len(self.open) + node.depth > MAX_DEPTH:
            raise self._error(_TOO_DEEP)

    def _place(self, node: _Node) -> None:
        """Puts a finished node into the list or mapping that is open."""
        if node.anchor:
            self.anchors[node.anchor] = node
        if not self.open:
            self._finish(node)
            return
        parent = self.open[-1]
        parent.size += node.size
        parent.characters += node.characters
        parent.depth = max(parent.depth, node.depth + 1)
        if isinstance(parent.data, list):
            parent.data.append(node.data)
            parent.text.append(node.text)
        elif parent.key is None:
            self._start_key(parent, node)
        else:
            self._finish_key(parent, parent.key, node)

    def _finish_key(self, mapping: _Node, key: str, value: _Node) -> None:
        datas, texts = (
            (value.data, value.text) if isinstance(value.data, list) else ([value.data], [value.text])
        )
        if mapping.merges and all(isinstance(data, dict) for data in datas):
            # YAML's merge, in which the mapping's own keys win, and then those of the earliest source.
            for data, text in zip(datas, texts, strict=True):
                for name in data:
                    mapping.data.setdefault(name, data[name])
                    mapping.text.setdefault(name, text[name])
        else:
            mapping.data[key] = value.data
            mapping.text[key] = value.text
        mapping.key = None

    def _start_key(self, mapping: _Node, key: _Node) -> None:
        if not isinstance(key.text, str):
            raise self._error("a key must be a plain name. Write `name: value`")
        mapping.key, mapping.merges = key.text, key.merges
        path = (*mapping.path, key.text)
        lines = self.document.lines
        if key.text in mapping.data and path in lines:
            self.document.duplicates.append((path, lines[path], self.line))
        lines[path] = self.line

    def _finish(self, root: _Node) -> None:
        if root.data is None:
            return
        if not isinstance(root.data, dict):
            raise self._error("expected `key: value` lines or a JSON object. Check that it is the right file")
        if self.document.data:
            raise self._error("a second YAML document starts above this line. Keep one")
        self.document.data = root.data
        self.document.texts = root.text

    def _error(self, message: str) -> InputError:
        return InputError(f"{self.document.name}:{self.line}: {message}.")
