"""The child process of `models.trace_process`. It answers each line of its input with one line of JSON."""

import json
import os
import select
import sys
import traceback
from pathlib import Path

import transformers

from ckptlaunch.common.patching import MissingNameError
from ckptlaunch.models.trace_protocol import Answer, Request, Setting
from ckptlaunch.weightless.architecture import Architecture
from ckptlaunch.weightless.hollow import guard_direct_access

_MOST_IDLE_SECONDS = 20  # so that it does not hold its memory while a run trains


class Answerer:
    """Keeps the latest model, since most requests are for another setting of it."""

    def __init__(self) -> None:
        self._latest: tuple[object, Architecture] | None = None

    def answer(self, request: Request) -> Answer:
        config = request["config"]
        runs_own_code = request["remote"] and config.get("auto_map")
        if config["model_type"] not in transformers.CONFIG_MAPPING and not runs_own_code:
            return Answer(error=f"transformers {transformers.__version__} lacks it", is_unknown_type=True)
        try:
            return self._traced(request)
        except MissingNameError as error:
            return Answer(error=str(error))
        except Exception as error:  # any model's code can fail in any way
            self._latest = None
            return Answer(error=_cause(error))

    def _traced(self, request: Request) -> Answer:
        if request["setting"] is None:
            structure, setting, trace = self._architecture(request, eager=False).structure()
            return Answer(structure=structure, traces=[(setting, trace)])
        setting = Setting(*request["setting"])
        return Answer(traces=[(setting, self._architecture(request, eager=setting.eager).trace(setting))])

    def _architecture(self, request: Request, *, eager: bool) -> Architecture:
        key = request["config"], request["remote"], eager
        if self._latest is None or self._latest[0] != key:
            self._latest = key, Architecture(request["config"], request["remote"], eager=eager)
        return self._latest[1]


def _cause(error: Exception) -> str:
    """The error, and the line of the model's own code that it came from."""
    lines = " ".join(str(error).split())
    cause = f"{type(error).__name__}: {lines[:300]}"
    in_model = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename).name.startswith(("modeling_", "configuration_"))
    ]
    if not in_model:
        return cause
    return f"{cause.rstrip('.')}, at {Path(in_model[-1].filename).name}:{in_model[-1].lineno}"


def main() -> None:
    # A model's code may print, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    guard_direct_access()
    answerer = Answerer()
    while select.select([sys.stdin], [], [], _MOST_IDLE_SECONDS)[0] and (line := sys.stdin.readline()):
        print(json.dumps(answerer.answer(json.loads(line))), file=answers, flush=True)
    os._exit(0)  # unloading torch takes a second, for which the plan would wait


if __name__ == "__main__":
    main()
