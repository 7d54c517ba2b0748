"""Convert between a Spec and job keys, which is the form that users, files and other processes know."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from ckptlaunch.hardware.gpu_names import find_gpu
from ckptlaunch.hardware.machine import Machine
from ckptlaunch.job.choices import Offload
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.schema import KEYS, Job, job_of_clean_values
from ckptlaunch.job.strategies import strategy_named
from ckptlaunch.job.tasks import task_named
from ckptlaunch.spec.layout import FOLLOWS_MICRO_BATCH, Layout
from ckptlaunch.spec.resolved import Overrides, Spec
from ckptlaunch.spec.training import Training

# A plan's job holds these too, but they follow from its other keys unless the user stated them.
DERIVED_KEYS = (
    "backend",
    "master_weights",
    "padded",
    "eval_batch",
    "generation_batch",
    "steps_per_generation",
)

_FOLLOW_THE_MICRO_BATCH = ("padded", "eval_batch")
_FIELDS: dict[type, list[str]] = {
    kind: [each.name for each in fields(kind)] for kind in (Training, Machine, Layout, Overrides)
}


def spec_from_keys(keys: Mapping[str, Any]) -> Spec:
    """Builds a Spec from clean job values, which must leave nothing open but the derived keys."""
    typed = {
        **keys,
        "task": task_named(keys["task"]),
        "strategy": strategy_named(keys["strategy"]),
        "offload": Offload.named(keys["offload"]),
        "gpu": find_gpu(keys["gpu_type"], keys["gpu_memory"]),
    }
    for key in _FOLLOW_THE_MICRO_BATCH:
        if keys.get(key) is None:
            typed[key] = FOLLOWS_MICRO_BATCH

    def values_for(kind: type) -> dict[str, Any]:
        return {name: typed.get(name) for name in _FIELDS[kind]}

    return Spec(
        training=Training(**values_for(Training)),
        machine=Machine(**values_for(Machine)),
        layout=Layout(**values_for(Layout)),
        overrides=Overrides(**values_for(Overrides)),
    )


def spec_from_job(job: Job, origins: Mapping[str, Origin]) -> Spec:
    """Builds the Spec of a plan's job, as it was before it was written out."""
    return spec_from_keys(without_derived(job.given(), origins))


def without_derived(keys: Mapping[str, Any], origins: Mapping[str, Origin]) -> dict[str, Any]:
    """A plan's job keys, less those that only follow from the others."""
    derived = [key for key in DERIVED_KEYS if origins.get(key) is Origin.PLANNER]
    return {key: value for key, value in keys.items() if key not in derived}


def keys_of(spec: Spec) -> dict[str, Any]:
    """Every job key, with the derived ones worked out."""
    backend = spec.layout.strategy.backend
    return _stated_keys(spec) | {
        "backend": backend and backend.value,
        "master_weights": spec.master_weights,
        "grad_accum": spec.grad_accum,
        "padded": spec.padded,
        "eval_batch": spec.eval_batch,
        "generation_batch": spec.generation_batch,
        "steps_per_generation": spec.steps_per_generation,
    }


def job_of(spec: Spec) -> Job:
    return job_of_clean_values(keys_of(spec))


def with_keys(spec: Spec, changes: Mapping[str, Any]) -> Spec:
    """The Spec with some clean job values replaced, as when a rank finds that the script differs from its plan.

    `micro_batch` and `grad_accum` describe the passes that really run, so the global batch follows them.
    """
    keys = {**_stated_keys(spec), **changes}
    if keys["mode"] != "qlora":
        keys["quant"] = None
    if "micro_batch" in changes or "grad_accum" in changes:
        passes = changes.get("grad_accum", spec.grad_accum)
        keys["global_batch"] = spec_from_keys(keys).mesh.data_parallel * keys["micro_batch"] * passes
    return spec_from_keys(keys)


def differing_keys(old: Spec, new: Spec) -> dict[str, Any]:
    """The job keys in which `new` differs, with its values."""
    before, after = keys_of(old), keys_of(new)
    return {key: after[key] for key in KEYS if after[key] != before[key]}


def _stated_keys(spec: Spec) -> dict[str, Any]:
    parts = (spec.training, spec.machine, spec.layout, spec.overrides)
    keys = {name: getattr(part, name) for part in parts for name in _FIELDS[type(part)]}
    keys["task"] = spec.training.task.name
    keys["strategy"] = spec.layout.strategy.name
    keys["offload"] = spec.layout.offload.names
    keys["gpu_type"] = keys.pop("gpu").name
    for key in _FOLLOW_THE_MICRO_BATCH:
        if keys[key] == FOLLOWS_MICRO_BATCH:
            keys[key] = None
    return keys
