"""The traces of one model: those that ship with the catalogue, those in the cache, and new ones."""

import hashlib
import json
import lzma
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from ckptlaunch.common.cache import cache_folder
from ckptlaunch.common.errors import CannotEstimateError
from ckptlaunch.common.writing import write_atomically
from ckptlaunch.libraries.versions import installed, release
from ckptlaunch.models.trace_protocol import FORMAT, Answer, RemoteCode, Request, Setting, Structure, Trace

SHIPPED = Path(__file__).with_name("traces")
STRUCTURE = "structure"  # its key, beside that of each setting


def key_of(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _digest(*values: Any) -> str:
    return hashlib.sha256(key_of([FORMAT, *values]).encode()).hexdigest()[:24]


def shipped_path(config: Mapping[str, Any]) -> Path:
    """Models of one shape share a file, and a changed config finds none."""
    return SHIPPED / f"{config['model_type']}-{_digest(config)[:8]}.xz"


def read_shipped(config: Mapping[str, Any]) -> dict[str, str]:
    """Each line of the file is a key, a tab and JSON, which is parsed only when it is needed."""
    try:
        lines = lzma.decompress(shipped_path(config).read_bytes()).decode().splitlines()
    except (OSError, ValueError):  # a model type need not make a valid file name
        return {}
    return dict(line.split("\t") for line in lines)


class Tracer:
    def __init__(self, name: str, config: Mapping[str, Any], remote: RemoteCode | None) -> None:
        self._name = name
        self._config = dict(config)
        self._remote = remote
        self._known: dict[str, Any] = {}
        self._has_said_why = False

    @cached_property
    def _shipped(self) -> dict[str, str]:
        return read_shipped(self._config)

    @cached_property
    def _cache_path(self) -> Path:
        versions = [installed().get(library) for library in ("torch", "transformers", "peft", "kernels")]
        return cache_folder() / f"trace-{_digest(self._config, bool(self._remote), versions)}.json"

    @cached_property
    def _cached(self) -> dict[str, Any]:
        with suppress(OSError, ValueError):
            if isinstance(cached := json.loads(self._cache_path.read_bytes()), dict):
                return cached
        return {}

    @cached_property
    def structure(self) -> Structure:
        structure: Structure = self._find(STRUCTURE, None, may_be_shipped=True)
        return structure

    def trace(self, setting: Setting) -> Trace:
        key = key_of(setting)
        if key not in self._known:
            self._known[key] = self._find(
                key, setting, may_be_shipped=not self._runs_older_fallbacks(setting)
            )
        trace: Trace = self._known[key]
        return trace

    def _runs_older_fallbacks(self, setting: Setting) -> bool:
        """Whether a shipped trace may be far too low: earlier releases had hungrier fallbacks for these kernels."""
        if setting.of_tower or set(setting.kernels) >= set(self.structure["kernel_packages"]):
            return False
        traced_with = self.structure["traced_with"]
        return release(installed().get("transformers", traced_with))[:2] < release(traced_with)[:2]

    def _find(self, key: str, setting: Setting | None, *, may_be_shipped: bool) -> Any:
        if may_be_shipped and key in self._shipped:
            return json.loads(self._shipped[key])
        if key not in self._cached:
            self._cached.update(entries_of(self._ask(setting)))
            with suppress(OSError):  # a read-only home only costs the next plan a trace
                self._cache_path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(self._cache_path, json.dumps(self._cached))
        return self._cached[key]

    def _ask(self, setting: Setting | None) -> Answer:
        from ckptlaunch.models.trace_process import ask_trace_process  # slow to import, and seldom needed

        model_type = self._config["model_type"]
        refusal = f"model: {self._name} is a {model_type}, which has no formula and"
        if "transformers" not in installed():
            raise CannotEstimateError(
                f"{refusal} needs transformers to be traced. Run `pip install transformers peft`."
            )
        if not self._has_said_why:
            _say(f"Tracing {model_type} without loading its weights. The result is cached.")
            self._has_said_why = True
        _say(f"  {_described(setting)}")
        request = Request(config=self._config, remote=self._remote, setting=setting)
        answer = ask_trace_process(request, lambda seconds: _say(f"  still tracing after {seconds} s"))
        if "error" in answer:
            cause = answer["error"].rstrip(".")
            raise CannotEstimateError(f"{refusal} could not be traced: {cause}. {self._way_out(answer)}.")
        return answer

    def _way_out(self, answer: Answer) -> str:
        if not answer.get("is_unknown_type"):
            return "If the config is right, give the model's size as --model"
        if self._config.get("auto_map"):
            return "Pass --trust-remote-code to run its own code"
        model_type = self._config["model_type"]
        if model_type != model_type.strip().lower():
            return f"Check the letter case of model_type: it is usually {model_type.strip().lower()!r}"
        return "Upgrade transformers, or give its size as --model"


def entries_of(answer: Answer) -> dict[str, Any]:
    """What an answer holds, by the keys that it is stored under."""
    traces = {key_of(setting): trace for setting, trace in answer["traces"]}
    return {STRUCTURE: answer["structure"], **traces} if "structure" in answer else traces


def _described(setting: Setting | None) -> str:
    if setting is None:
        return "importing transformers, and listing the layers"
    part = "the vision tower" if setting.of_tower else "the blocks"
    weights = "trained" if setting.trained else "frozen"
    autocast = " under autocast" if setting.autocast else ""
    return f"{part}, with {weights} {8 * setting.weight_width}-bit weights{autocast}"


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
