"""The ways in which people lay out a row, and the sequences that a task makes of each."""

import ast
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ckptlaunch.common.errors import shown
from ckptlaunch.data.data_protocol import DataError, Form

Message = dict[str, Any]


class Chat(NamedTuple):
    messages: list[Message]
    options: dict[str, Any]  # for the chat template
    is_plain_text_too: bool = False  # it was made from columns of text, so it can do without a template


Content = str | Chat | list[int]


class _Columns(NamedTuple):
    prompt: str | None
    answers: tuple[str, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return (self.prompt, *self.answers) if self.prompt else self.answers


def _whole(*names: str) -> list[_Columns]:
    return [_Columns(None, (name,)) for name in names]


_CONVERSATIONS = ("messages", "conversations", "conversation")
_QUESTIONS = ("instruction", "question", "query", "problem", "input")
_ANSWERS = ("completion", "output", "response", "answer", "solution")
# The first that a row has is taken. TRL's own come first, in TRL's order.
_SINGLE = [
    *_whole("input_ids"),
    _Columns("prompt", ("completion",)),
    *_whole(*_CONVERSATIONS, "text"),
    *(_Columns(prompt, (answer,)) for prompt in ("prompt", *_QUESTIONS) for answer in _ANSWERS),
    _Columns("sentence1", ("sentence2",)),
    _Columns("premise", ("hypothesis",)),
    *_whole("sentence", "content"),
]
_PAIRS = [
    _Columns(None, ("chosen_ids", "rejected_ids")),
    *(_Columns(prompt, ("chosen", "rejected")) for prompt in ("prompt", *_CONVERSATIONS, *_QUESTIONS, None)),
]
_PROMPTS = [
    *(_Columns(prompt, ()) for prompt in ("prompt", *_QUESTIONS)),
    *_whole(*_CONVERSATIONS, "text", "chosen"),
]
_COLUMNS_FOR = {
    Form.SEQUENCE: [*_SINGLE, *_PAIRS],
    Form.INPUT: _SINGLE,
    Form.PAIR: _PAIRS,
    Form.UNPAIRED: [*_PAIRS, *_SINGLE],
    Form.PROMPT: _PROMPTS,
}
_WANTED = {Form.PAIR: "chosen and rejected", Form.PROMPT: "prompt"}
_USUALLY_WANTED = "text, messages, conversations, prompt and completion, or instruction and output"
_BESIDE_THE_TEXT = ("system", "input", "context", "history", "tools", "chat_template_kwargs")
_KNOWN = {name for table in _COLUMNS_FOR.values() for columns in table for name in columns.names}
_ALWAYS_LISTS = (*_CONVERSATIONS, "input_ids", "chosen_ids", "rejected_ids", "history", "tools")
_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}


def _plain(name: str) -> str:
    return name.strip().lower()


def parsed_line(line: str) -> dict[str, Any]:
    """A row of a JSON Lines file. A blank line is one with no columns."""
    try:
        row = json.loads(line.lstrip("\ufeff").strip() or "{}", strict=False)
    except (ValueError, RecursionError) as error:
        raise DataError(
            f"{shown(line)} is not JSON ({getattr(error, 'msg', error)}). Fix that line."
        ) from None
    if not isinstance(row, dict):
        raise DataError(f"{shown(line)} is not a JSON object. Fix that line.")
    return row


def is_known_column(name: str) -> bool:
    return _plain(name) in _KNOWN


class RowReader:
    def __init__(self, columns: Sequence[str], form: Form, text_field: str | None) -> None:
        self._form = form
        self._layouts = _COLUMNS_FOR[form]
        if form is not Form.PAIR and text_field and _plain(text_field) != "text":
            self._layouts = [*_whole(_plain(text_field)), *self._layouts]
        if self._layout_of(frozenset(map(_plain, columns))) is None:
            wanted = _WANTED.get(form, _USUALLY_WANTED)
            raise DataError(
                f"its columns are {shown(list(columns))}, and this task needs {wanted}. Rename them."
            )
        self._needed = {*_BESIDE_THE_TEXT, *(name for layout in self._layouts for name in layout.names)}
        self.used_columns: dict[str, None] = {}

    def _layout_of(self, columns: frozenset[str]) -> _Columns | None:
        return next((layout for layout in self._layouts if columns.issuperset(layout.names)), None)

    def needs(self, column: str) -> bool:
        return _plain(column) in self._needed

    def samples(self, row: Mapping[str, Any]) -> list[list[Content]]:
        """The sequences of each sample that a row makes. One that lacks its text makes none."""
        values = {
            _plain(name): _parsed(_plain(name), value) for name, value in row.items() if self.needs(name)
        }
        values = {name: value for name, value in values.items() if value not in (None, "", [])}
        layout = self._layout_of(frozenset(values))
        if layout is None:
            return []
        self.used_columns |= dict.fromkeys(layout.names)
        if self._form is Form.PROMPT:
            return [[_as_prompt(_joined(values, layout.prompt, next(iter(layout.answers), None)))]]
        sequences = [_joined(values, layout.prompt, answer) for answer in layout.answers]
        if self._form is Form.UNPAIRED:
            return [[sequence] for sequence in sequences]
        return [sequences if self._form is Form.PAIR else sequences[:1]]


def _parsed(name: str, value: Any) -> Any:
    """A CSV file holds a list as JSON, or as Python prints it."""
    if not (isinstance(value, str) and value.lstrip().startswith("[")) or name == "text":
        return value
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            parsed = parse(value.strip())
            if name in _ALWAYS_LISTS or (parsed and all(map(_is_message, parsed))):
                return parsed
    return value


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.get("role") or value.get("from"))


def _joined(values: Mapping[str, Any], prompt_column: str | None, answer_column: str | None) -> Content:
    answer = values[answer_column] if answer_column else None
    if answer_column and answer_column.endswith("_ids"):
        if not isinstance(answer, list):
            raise DataError(f"{answer_column} is {shown(answer)}, and must be a list of tokens.")
        return answer
    prompt = _prompt(values, prompt_column) if prompt_column else None
    parts = [part for part in (prompt, answer) if part is not None]
    has_conversation = prompt_column in _CONVERSATIONS or answer_column in _CONVERSATIONS
    is_text = not has_conversation and all(isinstance(part, str | int | float) for part in parts)
    if is_text and prompt_column not in _QUESTIONS:
        return "".join(map(str, parts))
    before = _messages(prompt, "user", prompt_column)
    after = _messages(answer, "assistant", answer_column)
    repeats_the_prompt = after[:1] == before[:1] or (isinstance(prompt, str) and len(after) > 1)
    messages = after if repeats_the_prompt else [*before, *after]
    return Chat(
        [*_preamble(values, messages), *messages], _template_options(values), is_plain_text_too=is_text
    )


def _prompt(values: Mapping[str, Any], column: str) -> Any:
    if column != "instruction":
        return values[column]
    return "\n".join(str(values[name]) for name in (column, "input", "context") if name in values)


def _messages(value: Any, role: str, column: str | None) -> list[Message]:
    """A column's value as messages. Text is one message of this role."""
    if value is None:
        return []
    if isinstance(value, str | int | float) and column not in _CONVERSATIONS:
        return [{"role": role, "content": str(value)}]
    listed = value if isinstance(value, list) else [value]
    if not all(map(_is_message, listed)):
        raise DataError(
            f"{column} is {shown(value)}, and must be a list of messages, each with a role and a content."
        )
    return list(map(_message, listed))


def _message(written: Message) -> Message:
    """In the form that chat templates take. ShareGPT has other names, and images are counted by the job."""
    message = {key: value for key, value in written.items() if value is not None}
    role = message.pop("from", None) or message["role"]
    content = message.pop("value", None) or message.get("content", "")
    if isinstance(content, list):
        content = "".join(
            (part.get("text") or "") if isinstance(part, dict) else str(part) for part in content
        )
    return message | {"role": _ROLES.get(role, role), "content": str(content)}


def _preamble(values: Mapping[str, Any], messages: list[Message]) -> list[Message]:
    """The system prompt and the earlier turns that Alpaca and ShareGPT rows keep in columns of their own."""
    preamble = []
    if isinstance(values.get("system"), str) and messages[0]["role"] != "system":
        preamble.append({"role": "system", "content": values["system"]})
    for turn in values.get("history", ()):
        if isinstance(turn, list):
            preamble += [
                {"role": role, "content": str(text)}
                for role, text in zip(("user", "assistant"), turn, strict=False)
            ]
    return preamble


def _template_options(values: Mapping[str, Any]) -> dict[str, Any]:
    options = values.get("chat_template_kwargs")
    return {"tools": values.get("tools"), **(options if isinstance(options, dict) else {})}


def _as_prompt(content: Content) -> Content:
    if not isinstance(content, Chat):
        return content
    messages = content.messages
    if len(messages) > 1 and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    return content._replace(messages=messages, options=content.options | {"add_generation_prompt": True})
