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

from ckptlaunch.common.errors import CannotEstimateError
from ckptlaunch.common.writing import write_atomically
from ckptlaunch.libraries.versions import installed
from ckptlaunch.models.shape import Block, Linear, ModelShape

_CACHE_FORMAT = 1
_SECONDS = 600


def traced_shape(name: str, config: Mapping[str, Any], remote: dict[str, str] | None) -> ModelShape:
    """`remote` locates the model's own code, when the user has allowed it to run."""
    tracer = _Tracer(name, config, remote)
    found = tracer.structure()
    kinds = {kind: _block(weights, kind) for kind, weights in found["kinds"].items()}
    return ModelShape(
        name,
        found["model_type"],
        found["hidden"],
        found["vocab"],
        tuple(kinds[kind] for kind in found["order"]),
        found["tied"],
        decoder=None,
        tower=_block(found["rest"], ""),
        trace=tracer.activations,
    )


def _block(weights: Mapping[str, Any], name: str) -> Block:
    linears = tuple(Linear(*linear) for linear in weights["linears"])
    return Block(linears, other=weights["size"] - sum(linear.parameters for linear in linears), name=name)


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ckptlaunch"
    return Path(os.environ.get("CKPTLAUNCH_CACHE") or usual)


def _key(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


class _Tracer:
    def __init__(self, name: str, config: Mapping[str, Any], remote: dict[str, str] | None) -> None:
        self.name, self.request = name, {"config": dict(config), "remote": remote}
        versions = [installed().get(library) for library in ("torch", "transformers", "peft")]
        digest = hashlib.sha256(_key([_CACHE_FORMAT, config, bool(remote), versions]).encode()).hexdigest()
        self.path = cache_folder() / f"trace-{digest[:24]}.json"
        self.known: dict[str, Any] = {}
        with suppress(OSError, ValueError):
            self.known = json.loads(self.path.read_text(encoding="utf-8"))

    def structure(self) -> Any:
        if "structure" not in self.known:
            self._trace([])
        return self.known["structure"]

    def activations(self, setting: dict[str, Any], likely: list[dict[str, Any]]) -> dict[str, Any]:
        """A missing setting is traced together with the `likely` ones, since starting the child is the cost."""
        if _key(setting) not in self.known:
            self._trace(
                [setting, *(other for other in likely if other != setting and _key(other) not in self.known)]
            )
        return {**self.known["sizes"], "units": self.known[_key(setting)]}

    def _trace(self, settings: list[dict[str, Any]]) -> None:
        config = self.request["config"]
        assert config is not None
        refusal = f"model: {self.name} is a {config['model_type']}, which has no formula and"
        if "transformers" not in installed():
            raise CannotEstimateError(
                f"{refusal} needs transformers to be traced. Run `pip install transformers peft`."
            )
        what = "memory" if settings else "weights"
        print(
            f"Tracing the {what} of {config['model_type']} without loading it. The result is cached.",
            file=sys.stderr,
        )
        with tempfile.TemporaryDirectory() as folder:
            request, answer = Path(folder, "request.json"), Path(folder, "answer.json")
            request.write_text(json.dumps(self.request | {"settings": settings}))
            command = [sys.executable, "-m", "ckptlaunch.weightless.architecture", str(request), str(answer)]
            with suppress(subprocess.TimeoutExpired):
                subprocess.run(
                    command,
                    capture_output=True,
                    timeout=_SECONDS,
                    env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
                )
            result = (
                json.loads(answer.read_text()) if answer.exists() else {"error": "the trace did not finish"}
            )
        if "missing_name" in result:
            raise CannotEstimateError(f"{refusal} could not be traced: {result['missing_name']}")
        if "error" in result:
            own_code = config.get("auto_map") and not self.request["remote"]
            fix = (
                "Pass --trust-remote-code to run its own code"
                if own_code
                else "Upgrade transformers, or give its size as --model"
            )
            raise CannotEstimateError(f"{refusal} could not be traced ({result['error']}). {fix}.")
        self.known |= {"structure": result["structure"], "sizes": result["sizes"]}
        self.known |= dict(zip(map(_key, settings), result["activations"], strict=True))
        with suppress(OSError):  # a read-only home only costs the next plan a trace
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self.path, json.dumps(self.known))
