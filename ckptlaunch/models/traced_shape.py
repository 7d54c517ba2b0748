"""The shape of an architecture that has no formula, from a trace in a child process, cached on disk."""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ckptlaunch.common.cache import cache_folder
from ckptlaunch.common.errors import CannotEstimateError
from ckptlaunch.common.writing import write_atomically
from ckptlaunch.libraries.versions import installed
from ckptlaunch.models.block_parts import Linear, OpaqueBlock
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.models.trace_protocol import (
    FORMAT,
    RemoteCode,
    Structure,
    TraceAnswer,
    TracedPass,
    TracedWeights,
    TraceRequest,
    TraceSetting,
)

_SECONDS = 600


def traced_shape(name: str, config: Mapping[str, Any], remote: RemoteCode | None) -> ModelShape:
    tracer = Tracer(name, config, remote)
    structure = tracer.structure()
    kinds = {kind: _block(weights, kind) for kind, weights in structure["kinds"].items()}
    return ModelShape(
        name=name,
        model_type=structure["model_type"],
        hidden=structure["hidden"],
        vocab=structure["vocab"],
        blocks=tuple(kinds[kind] for kind in structure["order"]),
        tied=structure["tied"],
        tower=_block(structure["rest"], kind=""),
        tracer=tracer,
    )


def _block(weights: TracedWeights, kind: str) -> OpaqueBlock:
    linears = tuple(Linear(**linear) for linear in weights["linears"])
    in_linears = sum(linear.parameters for linear in linears)
    return OpaqueBlock(linears=linears, other_parameters=weights["parameters"] - in_linears, trace_name=kind)


def _key(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


class Tracer:
    """Answers questions about one config from the cache, and starts a trace for those that it lacks."""

    def __init__(self, name: str, config: Mapping[str, Any], remote: RemoteCode | None) -> None:
        self._name = name
        self._config = dict(config)
        self._remote = remote
        versions = [installed().get(library) for library in ("torch", "transformers", "peft")]
        digest = hashlib.sha256(_key([FORMAT, self._config, bool(remote), versions]).encode()).hexdigest()
        self._path = cache_folder() / f"trace-{digest[:24]}.json"
        self._known: dict[str, Any] = {}  # the structure, and the passes of each setting
        with suppress(OSError, ValueError):
            self._known = json.loads(self._path.read_text(encoding="utf-8"))

    def structure(self) -> Structure:
        if "structure" not in self._known:
            self._trace([])
        structure: Structure = self._known["structure"]
        return structure

    def passes(self, setting: TraceSetting, likely: list[TraceSetting]) -> list[TracedPass]:
        """The passes traced under a setting, one for each length.

        Starting the child is the cost, so a missing setting is traced together with the `likely` next ones.
        """
        if _key(setting) not in self._known:
            others = [other for other in likely if other != setting and _key(other) not in self._known]
            self._trace([setting, *others])
        passes: list[TracedPass] = self._known[_key(setting)]
        return passes

    def _trace(self, settings: list[TraceSetting]) -> None:
        model_type = self._config["model_type"]
        refusal = f"model: {self._name} is a {model_type}, which has no formula and"
        if "transformers" not in installed():
            raise CannotEstimateError(
                f"{refusal} needs transformers to be traced. Run `pip install transformers peft`."
            )
        what = "memory" if settings else "weights"
        print(
            f"Tracing the {what} of {model_type} without loading it. The result is cached.", file=sys.stderr
        )
        answer = _ask_child(TraceRequest(config=self._config, remote=self._remote, settings=settings))
        if "missing_name" in answer:
            raise CannotEstimateError(f"{refusal} could not be traced: {answer['missing_name']}")
        if "error" in answer:
            raise CannotEstimateError(
                f"{refusal} could not be traced ({answer['error']}). {self._way_out()}."
            )
        self._known["structure"] = answer["structure"]
        for setting, passes in zip(settings, answer["passes"], strict=True):
            self._known[_key(setting)] = passes
        with suppress(OSError):  # a read-only home only costs the next plan a trace
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path, json.dumps(self._known))

    def _way_out(self) -> str:
        if self._config.get("auto_map") and not self._remote:
            return "Pass --trust-remote-code to run its own code"
        model_type = self._config["model_type"]
        if model_type != model_type.strip().lower() and not self._remote:
            return f"Check the letter case of model_type: it is usually {model_type.strip().lower()!r}"
        return "Upgrade transformers, or give its size as --model"


def _ask_child(request: TraceRequest) -> TraceAnswer:
    with tempfile.TemporaryDirectory() as folder:
        request_file = Path(folder, "request.json")
        answer_file = Path(folder, "answer.json")
        request_file.write_text(json.dumps(request))
        with suppress(subprocess.TimeoutExpired):
            subprocess.run(
                [
                    sys.executable,
                    "-m",
                    "ckptlaunch.weightless.architecture",
                    str(request_file),
                    str(answer_file),
                ],
                capture_output=True,
                timeout=_SECONDS,
                env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
            )
        if not answer_file.exists():
            return TraceAnswer(error="the trace did not finish")
        answer: TraceAnswer = json.loads(answer_file.read_text())
        return answer
