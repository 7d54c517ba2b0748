"""Follow a shell script from its first line to its last, and list what it would start. Nothing is run."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tree_sitter import Node

from ckptlaunch.common.documents import read_text
from ckptlaunch.common.errors import InputError
from ckptlaunch.common.secrets import learn_from
from ckptlaunch.libraries.name_lists import name_list
from ckptlaunch.shell.builtins import BUILTINS, apply_builtin
from ckptlaunch.shell.conditions import Truth
from ckptlaunch.shell.control_flow import UNKNOWN_OUTPUT, ControlFlow, Jump
from ckptlaunch.shell.shell_state import State, items_of
from ckptlaunch.shell.shell_syntax import Source, Span, span_of
from ckptlaunch.shell.unresolved import as_written, is_one_mark, is_unresolved, unresolved_names
from ckptlaunch.shell.utilities import printed_by
from ckptlaunch.shell.wrappers import ASSIGNMENT, SHELLS, SUFFIXES, Wrapper, program_of, wrapped_from

# These are taken to succeed, so that what follows their && is certain.
_HOUSEKEEPING = name_list(": true mkdir touch cp mv rm ln chmod ulimit umask trap sleep wait")
_PREPARE_PYTHON = name_list("module ml conda pip")  # likewise, but these may print
_WRITE_FILES = name_list("cp mv sed tee ln")
# Files that set up Python and the shell. They are not read, as they hold nothing of the job.
_SETS_UP_A_SHELL = re.compile(
    r"(^|/)(activate|\.?(bashrc|zshrc|(bash_|z)?profile))$|/(profile\.d|init)/[^/]+$", re.IGNORECASE
)
_PRINTS_A_SET_UP = re.compile(r"activate\b|conda|mamba|lmod|modules", re.IGNORECASE)  # for `eval`
_KEYED_ITEM = re.compile(r"\[([^\]]*)\]=(.*)", re.DOTALL)


class Word(NamedTuple):
    text: str
    line: int


class Invocation(NamedTuple):
    """A program that the script would start."""

    words: tuple[Word, ...]
    variables: Mapping[str, str]  # those that the script has exported
    folder: str
    file: str
    wrappers: tuple[Wrapper, ...]
    written: Mapping[str, str]  # the text of each file that the script has written by then, by its path

    @property
    def place(self) -> str:
        return f"{self.file}:{self.words[0].line}"


class Gap(NamedTuple):
    """A line whose effect is not known."""

    name: str
    why: str


@dataclass
class Reading:
    invocations: list[Invocation] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    setup: list[tuple[str, ...]] = field(default_factory=list)  # commands that load modules and environments
    exit_place: str | None = None  # where the script is sure to stop early


def script_text(path: Path) -> str:
    """A script as it was meant. One that is pasted from a web page may have no-break spaces."""
    return read_text(path).replace("\xa0", " ")


def read_shell_script(
    source: Source, state: State, *, is_wanted: Callable[[str], bool], cards: Callable[[], int | None]
) -> Reading:
    """Lists the programs for whose first word `is_wanted` holds. `cards` counts the GPUs of a node."""
    learn_from(source.text)
    reader = _Reader(source, state, is_wanted, cards)
    try:
        with contextlib.suppress(Jump):
            reader.follow_file(source)
    except RecursionError:
        raise InputError(
            f"{source.name} nests too deeply to follow. Give ckptlaunch the training command itself."
        ) from None
    return reader.reading


class _Reader(ControlFlow):
    def __init__(
        self, source: Source, state: State, is_wanted: Callable[[str], bool], cards: Callable[[], int | None]
    ) -> None:
        super().__init__(source, state)
        self.is_wanted, self.cards = is_wanted, cards
        self.reading = Reading()
        self._functions: dict[str, tuple[Source, Node]] = {}
        self._hidden_by_locals: list[State] = []  # for each function being followed, the variables to restore
        self._wrappers: tuple[Wrapper, ...] = ()
        self._written: dict[str, str] = {}
        self._stray_words: dict[int, list[Node]] = {}  # that follow a redirection, by their command's end

    def follow_file(self, source: Source, path: str | None = None) -> Truth:
        own_path = self.state.items("BASH_SOURCE")
        self.state.variables["BASH_SOURCE"] = items_of([path or self.state.arguments[0]])
        try:
            return self.until("return", partial(self._follow, source, source.root.children))
        finally:
            self.state.variables["BASH_SOURCE"] = own_path

    def _follow(self, source: Source, nodes: Sequence[Node]) -> Truth:
        outer, self.source = self.source, source
        try:
            return self.statements(nodes)
        finally:
            self.source = outer

    def simple_statement(self, node: Node) -> Truth:
        match node.type:
            case "command":
                return self._command(node)
            case "redirected_statement":
                body = node.children_by_field_name("body")
                with self._redirected(node):
                    return self.statements(body)
            case "variable_assignment":
                self._assign(node)
            case "variable_assignments":
                return self.statements(node.children)
            case "declaration_command":
                self._declare(node)
            case "unset_command":
                self.state.variables |= dict.fromkeys(word.text for word in self._words(node.children[1:]))
            case "function_definition":
                name, definition = (node.children_by_field_name(part)[0] for part in ("name", "body"))
                self._functions[self.source.of(name)] = (self.source, definition)
            case _:
                self._gap(self.source.line(node.start_byte), "this kind of statement is not followed")
        return True

    def _words(self, nodes: Sequence[Node]) -> list[Word]:
        spans = self.source.words(nodes)
        return [
            Word(text, self.source.line(span.start)) for span in spans for text in self.expander.fields(span)
        ]

    def _gap(self, line: int, why: str, name: str | None = None) -> None:
        place = f"{self.source.name}:{line}"
        self.reading.gaps.append(Gap(name or place, f"{place}: {why}."))

    # Variables

    def _assign(self, node: Node) -> str:
        target, sign, *values = node.children
        name, _, subscript = self.source.of(target).partition("[")
        adds = sign.type == "+="
        expander = replace(self.expander, may_be_unset=lambda other: other == name)  # as in PATH=$PATH:bin
        if values and values[0].type == "array":
            items = dict(self.state.items(name) or {}) if adds else {}
            for span in self.source.words(values[0].named_children):
                if self.source.text[span.start] == "[" and (keyed := _KEYED_ITEM.match(expander.text(span))):
                    items[keyed[1]] = keyed[2]
                else:
                    items |= {str(len(items) + at): item for at, item in enumerate(expander.fields(span))}
            self.state.assign_items(name, items)
            return name
        index = (
            expander.text(Span(target.end_byte - len(subscript), target.end_byte - 1)) if subscript else "0"
        )
        value = expander.text(Span(sign.end_byte, node.end_byte))
        self.state.assign(name, (self.state.value(name) or "") + value if adds else value, index)
        return name

    def _declare(self, node: Node) -> None:
        keyword, *parts = node.children
        options = "".join(self.source.of(part) for part in parts if self.source.of(part).startswith("-"))
        before = self.state.copy()
        names = []
        for part in parts:
            if part.type == "variable_assignment":
                names.append(self._assign(part))
                continue
            for word in self._words([part]):
                if assignment := ASSIGNMENT.fullmatch(word.text):
                    self.state.assign(*assignment.groups())
                elif is_unresolved(word.text):
                    self._gap(word.line, "it sets variables that cannot be read")
                names.append(word.text.partition("=")[0])
        if keyword.type == "export" or "x" in options:
            self.state.exported |= set(names)
        elif self._hidden_by_locals and keyword.type != "readonly" and "g" not in options:
            for name in names:
                self._hidden_by_locals[-1].variables.setdefault(name, before.items(name))

    # Input and output

    @contextlib.contextmanager
    def _redirected(self, node: Node) -> Iterator[None]:
        """Meanwhile, commands read and write what this node's redirections name."""
        redirections = node.children_by_field_name("redirect")
        redirections += [inner for each in redirections for inner in each.children_by_field_name("redirect")]
        outer, target, appends = self.given, None, False
        for redirection in redirections:
            sign = self.source.of(redirection).lstrip("1")
            destinations = redirection.children_by_field_name("destination")
            if body := node.child_by_field_name("body"):
                self._stray_words.setdefault(body.end_byte, []).extend(destinations[1:])
            if sign.startswith("<"):
                self.given = self._input(redirection)
            elif destinations and sign.startswith((">", "&>")) and not sign.startswith(">&"):
                target, appends = self._path(self.expander.text(span_of(destinations[0]))), ">>" in sign[:3]
        with self.capturing() as captured:
            try:
                yield
            finally:
                self.given = outer
        if target is None:
            self.state.output += captured[0]
        else:
            earlier = self._written.get(target, UNKNOWN_OUTPUT) if appends else ""
            self._written[target] = UNKNOWN_OUTPUT if self.doubts else earlier + captured[0]

    def _input(self, redirection: Node) -> str:
        if redirection.type == "herestring_redirect":
            return self.expander.text(span_of(redirection.children[-1])) + "\n"
        parts = {child.type: child for child in redirection.children}
        if "heredoc_body" not in parts:
            return UNKNOWN_OUTPUT
        text = self.source.text
        body = Span(text.rfind("\n", 0, parts["heredoc_body"].start_byte) + 1, parts["heredoc_body"].end_byte)
        is_literal = not self.source.of(parts["heredoc_start"]).isidentifier()
        document = text[body.start : body.end] if is_literal else self.expander.document(body)
        return re.sub(r"(?m)^\t+", "", document) if "<<-" in parts else document

    def _path(self, name: str) -> str:
        return os.path.normpath(os.path.join(self.state.folder, name))  # noqa: PTH118

    # Commands

    def _command(self, node: Node) -> Truth:
        named = (node.children_by_field_name(part) for part in ("name", "argument"))
        words = self._words([*next(named), *next(named), *self._stray_words.pop(node.end_byte, [])])
        before = self.state.copy()
        names = [self._assign(child) for child in node.children if child.type == "variable_assignment"]
        if not words:
            return True
        self.state.exported |= set(names)
        try:
            with self._redirected(node):
                return self._start(words)
        finally:  # the assignments before a command are its own
            self.state.variables |= {name: before.items(name) for name in names}
            self.state.exported -= set(names) - before.exported

    def _start(self, words: Sequence[Word]) -> Truth:
        texts, line = [word.text for word in words], words[0].line
        program = texts[0]
        if program in self._functions:
            return self._call(program, texts[1:])
        if program in ("exit", "return", "break", "continue"):
            if program == "exit" and not self.doubts:
                self.reading.exit_place = f"{self.source.name}:{line}"
            raise Jump(program, texts[1] == "0" if texts[1:] and texts[1].isdigit() else None)
        if program in BUILTINS or (texts[:2] == ["printf", "-v"] and texts[2:]):
            return apply_builtin(texts, self.state, self.given)
        if program in ("source", ".") and texts[1:]:
            return self._source(texts, line)
        if program == "eval":
            return self._evaluate(" ".join(texts[1:]), line)
        if (start := wrapped_from(texts, self.is_wanted)) is not None:
            return self.in_subshell(partial(self._unwrap, words, start))
        if program_of(program) in SHELLS or program.endswith(SUFFIXES):
            return self.in_subshell(partial(self._start_shell, texts, line))
        return self._other_program(words)

    def _other_program(self, words: Sequence[Word]) -> Truth:
        texts, line = [word.text for word in words], words[0].line
        program = texts[0]
        if (output := printed_by(texts, self.given, self.state, self.cards)) is not None:
            self.state.output += output
            return True
        if self.is_wanted(program) or (is_one_mark(program) and any(map(self.is_wanted, texts[1:]))):
            environment, written = self.state.environment(), dict(self._written)
            self.reading.invocations.append(
                Invocation(
                    tuple(words), environment, self.state.folder, self.source.name, self._wrappers, written
                )
            )
        elif program.startswith("--"):
            why = "it starts with a flag, so the shell takes it for a new command. Look for a comment, or a "
            self._gap(line, why + "missing or misplaced backslash, on the line above")
        elif program in ("module", "ml") or texts[1:2] == ["activate"]:
            self.reading.setup.append(tuple(texts))
        elif program in _WRITE_FILES and (program != "sed" or any(text.startswith("-i") for text in texts)):
            self._written[self._path(texts[-1])] = UNKNOWN_OUTPUT
        if program in (*_HOUSEKEEPING, "false"):
            return program != "false"
        self.state.output += UNKNOWN_OUTPUT
        return True if program in _PREPARE_PYTHON else None

    def _call(self, name: str, arguments: Sequence[str]) -> Truth:
        source, body = self._functions[name]
        self._hidden_by_locals.append(replace(self.state, variables={}))
        try:
            with self._given_arguments(arguments):
                return self.until("return", partial(self._follow, source, [body]))
        finally:
            self.state.variables |= self._hidden_by_locals.pop().variables

    @contextlib.contextmanager
    def _given_arguments(self, arguments: Sequence[str]) -> Iterator[None]:
        outer = self.state.arguments
        self.state.arguments = (outer[0], *arguments)
        try:
            yield
        finally:
            self.state.arguments = outer

    def _unwrap(self, words: Sequence[Word], start: int) -> Truth:
        options = tuple(word.text for word in words[1:start])
        for assignment in filter(None, map(ASSIGNMENT.fullmatch, options)):
            self.state.assign(*assignment.groups())
            self.state.exported |= {assignment[1]}
        outer = self._wrappers
        self._wrappers += (Wrapper(program_of(words[0].text), options),)
        try:
            return self._start(words[start:])
        finally:
            self._wrappers = outer

    def _evaluate(self, text: str, line: int) -> Truth:
        if is_one_mark(text) and _PRINTS_A_SET_UP.search(as_written(text)):
            self.reading.setup.append(("eval", text))
        elif is_one_mark(text):
            self._gap(
                line, "it runs text that cannot be read, which may set anything", unresolved_names(text)[0]
            )
        source = Source(text, self.source.name, run_on_line=line)
        return self._follow(source, source.root.children)

    def _source(self, words: Sequence[str], line: int) -> Truth:
        if _SETS_UP_A_SHELL.search(as_written(words[1])):
            self.reading.setup.append(tuple(words))
            return True
        source = self._script_at(words[1], line)
        if source is None:
            return True
        if not words[2:]:
            return self.follow_file(source, words[1])
        with self._given_arguments(words[2:]):
            return self.follow_file(source, words[1])

    def _start_shell(self, words: Sequence[str], line: int) -> Truth:
        """A new shell, which sees only the variables that are exported."""
        state = self.state
        hidden = state.variables.keys() - state.exported
        state.variables = {name: items for name, items in state.variables.items() if name not in hidden}
        first = 1 if program_of(words[0]) in SHELLS else 0
        start = next((at for at in range(first, len(words)) if not words[at].startswith("-")), None)
        if start is None:
            return self._evaluate(self.given, line)
        if re.fullmatch(r"-\w*c", words[start - 1]):
            state.arguments = tuple(words[start + 1 :]) or (words[0],)
            return self._evaluate(words[start], line)
        state.arguments = tuple(words[start:])
        source = self._script_at(words[start], line)
        return self.follow_file(source) if source else None

    def _script_at(self, name: str, line: int) -> Source | None:
        path = self._path(name)
        if path in self._written:
            return Source(self._written[path], self.source.name, run_on_line=line)
        if os.path.isfile(path):  # noqa: PTH113  Path.is_file raises on an overlong name
            text = script_text(Path(path))
            learn_from(text)
            return Source(text, os.path.relpath(path))
        if not self.doubts:  # else the script has asked whether it is there
            shown = (unresolved_names(name) or [name])[0]
            self._gap(line, f"{as_written(name)} was not found, and may set anything", shown)
        return None
