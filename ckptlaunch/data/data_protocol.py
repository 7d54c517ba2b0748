"""What a plan asks of the process that reads a data set, and what it is told."""

from enum import StrEnum
from typing import NamedTuple

from ckptlaunch.common.errors import InputError

FORMAT = 1  # of cached answers. Raise it when the same data would give another one
MARK = "\x1e"  # starts each of the child's messages, among whatever its libraries print


class DataError(InputError):
    """The data set cannot be read. The message names the cause and the fix."""


class TokenizerError(DataError):
    """The data set may be sound, but there is no tokenizer to measure it with."""


class Form(StrEnum):
    """What a task makes of a row."""

    SEQUENCE = "sequence"  # one, which ends with the tokenizer's end token
    INPUT = "input"  # a classifier's, which does not
    PAIR = "pair"  # a chosen and a rejected sequence
    UNPAIRED = "unpaired"  # like a sequence, but a pair makes two samples
    PROMPT = "prompt"  # the model will write the rest


class Coverage(StrEnum):
    """Which of the samples were measured."""

    ALL = "all"
    RANDOM = "random"
    START = "start"  # drawn from the start of its files, as the set is too large or too far away to scan


class Source(NamedTuple):
    """A data set as a user or a script names it."""

    name: str
    config: str | None = None
    split: str | None = None
    text_field: str | None = None


class Question(NamedTuple):
    source: Source  # a folder is named by its absolute path
    files: list[str]  # empty for a folder or a hub id, whose files `datasets` chooses
    form: Form
    tokenizer: str
    revision: str
    trust_remote_code: bool


class Lengths(NamedTuple):
    """What reading found. It does not depend on `seq_len` or the batch, so one reading serves every plan."""

    counts: list[tuple[list[int], int]]  # the tokens in each sequence of a sample, and how many have those
    coverage: Coverage
    samples: int | None  # in the whole set; None if it was not scanned and does not say
    longest_seen: int  # the longest of all only if all were measured
    columns: list[str]  # that the text came from
    remarks: list[str]
