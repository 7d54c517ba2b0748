"""The Plan, and its JSON form."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptlaunch.common.errors import CannotEstimateError
from ckptlaunch.common.secrets import hide_within
from ckptlaunch.estimate.memory import Memory, estimate_memory
from ckptlaunch.estimate.speed import Speed
from ckptlaunch.estimate.verdict import Verdict
from ckptlaunch.estimate.weights import trainable_parameters
from ckptlaunch.job import Job
from ckptlaunch.job.job_files import PLAN_FORMAT
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.schema import KEYS, json_values, spelled
from ckptlaunch.models.resolve import Shapes
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.planning.alternatives import Alternative
from ckptlaunch.planning.gains import Gain
from ckptlaunch.planning.run_only import run_only
from ckptlaunch.planning.suggestions import Suggestion
from ckptlaunch.spec import Spec
from ckptlaunch.spec.job_keys import job_of

if TYPE_CHECKING:
    from ckptlaunch.data.data_summary import DataSummary, Reading

_SECONDS_AN_HOUR = 3600
_MEMORY_KEYS = (
    "peak_allocated_bytes",
    "peak_phase",
    "parts",
    "phases",
    "required_bytes",
    "capacity_bytes",
    "host_bytes",
    "host_phases",
    "host_capacity_bytes",
    "loads_on_host",
)


class Estimate(NamedTuple):
    shapes: Shapes
    memory: Memory
    speed: Speed


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A job with every choice filled in, its estimate, and the reasons. `to_dict()` is the stable form.

    For a model that cannot be estimated, `estimate`, `shape`, `memory`, `speed` and `fits` are None.
    """

    spec: Spec
    origins: Mapping[str, Origin]  # of every job key
    estimate: Estimate | None
    reasons: Mapping[str, str]  # for each choice, by its job key
    notes: tuple[str, ...] = ()  # assumptions, and changes to the script
    warnings: tuple[str, ...] = ()
    not_understood: tuple[str, ...] = ()  # flags, keys and classes that may move memory, and are not counted
    kept_for_care: tuple[str, ...] = ()  # the choices that are the script's own only because of those
    ruled_out: Mapping[str, str] = field(default_factory=dict)  # keys that are not ours to switch on, and why
    alternatives: tuple[Alternative, ...] = ()
    gains: tuple[Gain, ...] = ()
    suggestions: tuple[Suggestion, ...] = ()
    reading: "Reading | None" = None  # of its data set

    @cached_property
    def job(self) -> Job:
        """The job in its public form. It is a copy, so changing one of its mappings changes no plan."""
        return job_of(self.spec)

    @property
    def sources(self) -> dict[str, str]:
        """The origins as plan.json holds them."""
        return {key: self.origins[key].value for key in KEYS}

    def estimated(self) -> Estimate:
        """The estimate, for a caller that cannot do without one."""
        if self.estimate is None:
            raise CannotEstimateError("This job has no estimate.")
        return self.estimate

    @property
    def shape(self) -> ModelShape | None:
        return self.estimate.shapes.trained if self.estimate else None

    @property
    def memory(self) -> Memory | None:
        return self.estimate.memory if self.estimate else None

    @property
    def speed(self) -> Speed | None:
        return self.estimate.speed if self.estimate else None

    @property
    def fits(self) -> bool | None:
        return self.estimate.memory.fits if self.estimate else None

    @property
    def verdict(self) -> Verdict:
        if self.estimate is None or self.not_understood:
            return Verdict.UNKNOWN
        return self.estimate.memory.verdict

    @property
    def run_only(self) -> tuple[str, ...]:
        """What the rendered files cannot do without `ckptlaunch run`."""
        if self.estimate is None:
            return ()
        shapes, memory = self.estimate.shapes, self.estimate.memory
        return tuple(run_only(self.spec, shapes, memory, self.memory_without_run or memory))

    @cached_property
    def memory_without_run(self) -> Memory | None:
        """The memory under `launch.sh`, where each rank keeps its own copy of what it loads."""
        if self.estimate is None:
            return None
        return estimate_memory(self.spec, self.estimate.shapes, under_run=False)

    @property
    def trainable_parameters(self) -> int | None:
        return trainable_parameters(self.spec, self.shape) if self.shape else None

    @cached_property
    def data(self) -> "DataSummary | None":
        if self.reading is None or self.estimate is None:
            return None
        from ckptlaunch.data.data_summary import DataSummary

        return DataSummary(self.reading, self.spec, self.estimate.shapes)

    @property
    def training_seconds(self) -> float | None:
        tokens = self.spec.training.tokens
        if self.speed is None or tokens is None:
            return None
        return self.seconds_for(tokens)

    def seconds_for(self, tokens: int) -> float:
        """In batches of its data if that was read, else in full ones."""
        if self.data:
            return tokens / self.data.tokens_per_second
        return tokens / (self.estimated().speed.tokens_per_second_per_gpu * self.spec.machine.gpus)

    @property
    def cost(self) -> float | None:
        return self.training_seconds and self.cost_of(self.training_seconds)

    def cost_of(self, seconds: float) -> float | None:
        """What its cards cost for that long, with those of a vLLM server. None if they have no price."""
        machine = self.spec.machine
        cards = machine.gpus + (self.spec.layout.vllm_gpus or 0)
        return machine.price and machine.price * cards * seconds / _SECONDS_AN_HOUR

    def to_dict(self) -> dict[str, Any]:
        job = job_as_stored(self.spec)
        reasons = [f"{key} {spelled(job[key])}: {why}" for key, why in self.reasons.items()]
        speed = {key: getattr(self.speed, key, None) for key in Speed._fields}
        shape = self.shape
        memory = {key: getattr(self.memory, key, None) for key in _MEMORY_KEYS}
        memory["host_bytes_without_run"] = getattr(self.memory_without_run, "host_bytes", None)
        return {
            "format": PLAN_FORMAT,
            "fits": self.fits,
            "verdict": self.verdict.value,
            "not_understood": hide_within(self.not_understood),
            "job": job,
            "model": {
                "parameters": shape and shape.parameters,
                "trainable_parameters": self.trainable_parameters,
                "architecture": shape and shape.model_type,
                "layers": shape and shape.layers,
                "origin": shape and shape.origin,
            },
            "memory": json_values(memory),
            "speed": json_values(speed | {"training_seconds": self.training_seconds, "cost": self.cost}),
            "data": self.data and self.data.to_dict(),
            "sources": self.sources,
            "reasons": hide_within([*reasons, *self.notes]),
            "warnings": hide_within(self.warnings),
            "run_only": list(self.run_only),
            "alternatives": [_entry(alternative) for alternative in self.alternatives],
            "gains": [_entry(gain) for gain in self.gains],
            "suggestions": [_entry(suggestion) for suggestion in self.suggestions],
        }


def job_as_stored(spec: Spec) -> dict[str, Any]:
    """The job as files hold it: with no secrets, and with no path that names this machine."""
    job = job_of(replace(spec, overrides=spec.overrides.public)).to_dict()
    for key in ("model", "teacher", "dataset"):
        if job[key] and Path(job[key]).is_absolute():
            job[key] = os.path.relpath(job[key])
    job["reward_models"] = [
        os.path.relpath(name) if Path(name).is_absolute() else name for name in job["reward_models"]
    ]
    return job


def _entry(entry: Alternative | Gain | Suggestion) -> dict[str, Any]:
    return entry._asdict() | {"change": json_values(entry.change)}
