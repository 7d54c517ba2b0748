"""The Plan, and its JSON form."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ckptlaunch.common.secrets import public_variables
from ckptlaunch.estimate.legacy import recipe_for
from ckptlaunch.estimate.memory import Memory
from ckptlaunch.estimate.speed import Speed
from ckptlaunch.estimate.weights import weights_of
from ckptlaunch.job import Job
from ckptlaunch.job.job_files import PLAN_FORMAT
from ckptlaunch.job.schema import spelled
from ckptlaunch.models.shape import ModelShape

_MEMORY_KEYS = (
    *("peak_allocated_bytes", "peak_phase", "parts", "phases", "required_bytes", "capacity_bytes"),
    *("host_bytes", "host_phases", "host_capacity_bytes", "loads_on_host"),
)


class Alternative(NamedTuple):
    change: dict[str, Any]  # to the plan's job
    fits: bool
    required_bytes: int
    relative_speed: float
    why: str  # it lost


class Suggestion(NamedTuple):
    change: dict[str, Any]  # to the job as it was asked for
    why: str
    changes_training: bool
    required_bytes: int
    host_bytes: int


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A job with every choice filled in, its estimate, and the reasons. `to_dict()` is the stable form.

    For a model that cannot be estimated, `shape`, `memory`, `speed` and `fits` are None.
    """

    job: Job
    sources: Mapping[str, str]
    shape: ModelShape | None = None
    memory: Memory | None = None
    speed: Speed | None = None
    reasons: Mapping[str, str]  # for each choice, by its job key
    notes: tuple[str, ...] = ()  # assumptions, and changes to the script
    warnings: tuple[str, ...] = ()
    run_only: tuple[str, ...] = ()  # what the rendered files cannot do without `ckptlaunch run`
    alternatives: tuple[Alternative, ...] = ()
    suggestions: tuple[Suggestion, ...] = ()

    @property
    def fits(self) -> bool | None:
        return self.memory.fits if self.memory else None

    @property
    def trainable_parameters(self) -> int | None:
        return weights_of(recipe_for(self.job, self.shape)).trained if self.shape else None

    @property
    def training_seconds(self) -> float | None:
        if self.speed is None or self.job.tokens is None:
            return None
        return self.job.tokens / (self.speed.tokens_per_second_per_gpu * self.job.gpus)

    def to_dict(self) -> dict[str, Any]:
        job = self.job.to_dict()
        job["env"] = public_variables(self.job.env)
        for key in ("model", "teacher"):
            if job[key] and Path(job[key]).is_absolute():
                job[key] = os.path.relpath(job[key])
        reasons = [f"{key} {spelled(getattr(self.job, key))}: {why}" for key, why in self.reasons.items()]
        shape, memory, speed = self.shape, self.memory, self.speed
        return {
            "format": PLAN_FORMAT,
            "fits": self.fits,
            "job": job,
            "model": {
                "parameters": shape and shape.parameters,
                "trainable_parameters": self.trainable_parameters,
                "architecture": shape and shape.model_type,
                "layers": shape and len(shape.blocks),
                "origin": shape and shape.origin,
            },
            "memory": {key: getattr(memory, key, None) for key in _MEMORY_KEYS},
            "speed": {key: getattr(speed, key, None) for key in Speed._fields}
            | {"training_seconds": self.training_seconds},
            "sources": {key: self.sources[key] for key in job if key in self.sources},
            "reasons": [*reasons, *self.notes],
            "warnings": list(self.warnings),
            "run_only": list(self.run_only),
            "alternatives": [_with_lists(alternative) for alternative in self.alternatives],
            "suggestions": [_with_lists(suggestion) for suggestion in self.suggestions],
        }


def _with_lists(entry: Alternative | Suggestion) -> dict[str, Any]:
    change = {key: list(value) if isinstance(value, tuple) else value for key, value in entry.change.items()}
    return entry._asdict() | {"change": change}
