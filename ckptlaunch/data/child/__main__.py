"""The child process of `data.reader_process`. It reads one question from its input, and prints its answer."""

import json
import os
import sys
import time
from typing import Any

from ckptlaunch.data.data_protocol import MARK, DataError, Form, Question, Source, TokenizerError

_SECONDS_BETWEEN_SIGNS = 0.1


def _tell(message: dict[str, Any]) -> None:
    print(MARK + json.dumps(message), flush=True)


class _Signs:
    def __init__(self) -> None:
        self._last = 0.0

    def __call__(self, stage: str, done: float | None) -> None:
        if done is None or time.monotonic() - self._last >= _SECONDS_BETWEEN_SIGNS:
            _tell({"stage": stage, "done": done})
            self._last = time.monotonic()


def main() -> None:
    source, files, form, *of_the_tokenizer = json.load(sys.stdin)
    question = Question(Source(*source), files, Form(form), *of_the_tokenizer)
    os.environ["USE_TORCH"] = "0"  # `datasets` reads this as it is imported
    from ckptlaunch.data.child.read_lengths import read_lengths

    try:
        _tell(read_lengths(question, _Signs())._asdict())
    except DataError as error:
        _tell({"error": str(error), "is_of_tokenizer": isinstance(error, TokenizerError)})
    os._exit(0)  # pyarrow's threads can hang an orderly exit


if __name__ == "__main__":
    main()
