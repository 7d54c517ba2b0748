"""Count tokens with the model's tokenizer and chat template, as TRL's trainers would."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from ckptlaunch.data.child.row_formats import Chat, Content
from ckptlaunch.data.data_protocol import DataError, Form, Question, TokenizerError

_LONGEST_PIECE = 2**17  # characters. The tokenizer needs a hundred times a text's size
_LONGEST_CAUSE = 200
_NO_TEMPLATE = "The tokenizer has no chat template, so each message is counted as its role and its text."


class Rendered(NamedTuple):
    text: str
    other_tokens: int  # those that the tokenizer adds, or all of a row that is tokenised already


def cause_of(error: BaseException) -> str:
    error = error.__cause__ or error
    return " ".join(str(error).split())[:_LONGEST_CAUSE].rstrip(".") or type(error).__name__


class TokenCounter:
    def __init__(self, question: Question) -> None:
        with nullcontext() if question.trust_remote_code else _torch_hidden():
            self._tokenizer = _load(question)
        has_an_end = question.form not in (Form.INPUT, Form.PROMPT)
        self._end = (self._tokenizer.eos_token or "") if has_an_end else ""
        self._added_tokens = len(self._tokenizer("")["input_ids"])
        self.remarks: dict[str, None] = {}

    def rendered(self, content: Content) -> Rendered:
        if isinstance(content, list):
            return Rendered("", len(content))
        if not isinstance(content, Chat):
            return Rendered(content.removesuffix(self._end) + self._end, self._added_tokens)
        if self._tokenizer.chat_template:
            return Rendered(self._templated(content), 0)
        if content.is_plain_text_too:
            return self.rendered("\n".join(message["content"] for message in content.messages))
        self.remarks[_NO_TEMPLATE] = None
        return self.rendered("\n".join(f"{each['role']}: {each['content']}" for each in content.messages))

    def _templated(self, chat: Chat) -> str:
        try:
            return str(self._tokenizer.apply_chat_template(chat.messages, tokenize=False, **chat.options))
        except Exception as error:  # a template may raise anything
            raise DataError(
                f"the model's chat template refuses the messages ({cause_of(error)}). Fix it."
            ) from None

    def lengths(self, texts: list[Rendered]) -> list[int]:
        lengths = [each.other_tokens for each in texts]
        pieces = [  # the tokenizer refuses half of a surrogate pair, which JSON can hold
            (number, each.text[start : start + _LONGEST_PIECE].encode(errors="replace").decode())
            for number, each in enumerate(texts)
            for start in range(0, len(each.text), _LONGEST_PIECE)
        ]
        for (number, _), ids in zip(pieces, self._ids([piece for _, piece in pieces]), strict=True):
            lengths[number] += len(ids)
        return lengths

    def _ids(self, pieces: list[str]) -> list[list[int]]:
        if not pieces:
            return []
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        ids: list[list[int]] = self._tokenizer(pieces, **options)["input_ids"]
        return ids


@contextmanager
def _torch_hidden() -> Iterator[None]:
    """transformers would import it, which would double this process's start and its memory."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules["torch"] is None:
            del sys.modules["torch"]


def _load(question: Question) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            question.tokenizer, revision=question.revision, trust_remote_code=question.trust_remote_code
        )
    except Exception as error:  # its files, the hub or its own code
        raise TokenizerError(f"the model's tokenizer cannot be loaded ({cause_of(error)}).") from None
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # what transformers makes of missing files
        raise TokenizerError("the model's tokenizer has no vocabulary. Download all of its files.")
    return tokenizer
