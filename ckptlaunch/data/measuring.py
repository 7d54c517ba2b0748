"""A data set's lengths: from the cache, or else from a child process."""

import hashlib
import json
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, NamedTuple

from ckptlaunch.common.cache import cache_folder
from ckptlaunch.common.errors import InputError
from ckptlaunch.common.own_files import read_json
from ckptlaunch.common.writing import write_atomically
from ckptlaunch.data.data_protocol import (
    FORMAT,
    Coverage,
    DataError,
    Form,
    Lengths,
    Question,
    Source,
    TokenizerError,
)
from ckptlaunch.data.locating import locate_data, locate_tokenizer
from ckptlaunch.libraries.versions import installed
from ckptlaunch.spec import Training


class Patience(NamedTuple):
    hub_seconds: float  # for its first answer
    silent_seconds: float  # between the child's signs of progress
    tries_again: bool  # what failed before, although nothing has changed since


ASKED_FOR = Patience(hub_seconds=30, silent_seconds=300, tries_again=True)
IN_PASSING = Patience(hub_seconds=2, silent_seconds=15, tries_again=False)


def measure(source: Source, form: Form, model: str, training: Training, patience: Patience) -> Lengths:
    """Raises DataError. `model` names the tokenizer."""
    try:
        return _measure(source, form, model, training, patience)
    except OSError as error:
        raise DataError(f"{error.strerror or error}. Check the permissions and the free space.") from None


def _measure(source: Source, form: Form, model: str, training: Training, patience: Patience) -> Lengths:
    data = locate_data(source, patience.hub_seconds)
    revision = training.revision if model == training.model else "main"
    tokenizer = locate_tokenizer(model, revision, patience.hub_seconds)
    question = Question(
        source=source._replace(name=data.name),
        files=list(data.files),
        form=form,
        tokenizer=tokenizer.name,
        revision=revision,
        trust_remote_code=training.trust_remote_code,
    )
    identity = json.dumps([FORMAT, question, data.stamp, tokenizer.stamp, installed().get("transformers")])
    path = cache_folder() / f"lengths-{hashlib.sha256(identity.encode()).hexdigest()[:24]}.json"
    answer = read_json(path)
    if not (_is_lengths(answer) or (_is_failure(answer) and not patience.tries_again)):
        answer = _ask(question, source.name, patience)
        with suppress(OSError, InputError):  # a read-only home only costs the next plan a reading
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, json.dumps(answer))
    if _is_failure(answer):
        raise (TokenizerError if answer["is_of_tokenizer"] else DataError)(answer["error"])
    return Lengths(**answer)._replace(coverage=Coverage(answer["coverage"]))


def _is_lengths(answer: object) -> bool:
    return isinstance(answer, dict) and answer.keys() == set(Lengths._fields)


def _is_failure(answer: object) -> bool:
    return isinstance(answer, dict) and answer.keys() == {"error", "is_of_tokenizer"}


def _ask(question: Question, name: str, patience: Patience) -> dict[str, Any]:
    from ckptlaunch.data.reader_process import ask_reader

    if missing := [library for library in ("datasets", "transformers") if find_spec(library) is None]:
        raise DataError(f"reading it needs more libraries. Run `pip install {' '.join(missing)}`.")
    return ask_reader(question, name, patience.silent_seconds)
