"""Use a stored plan as a job file. What ckptlaunch worked out for it holds only while its reasons do."""

from collections.abc import Collection, Mapping
from typing import Any

from ckptlaunch.job.job_files import StoredJob
from ckptlaunch.job.origin import Origin
from ckptlaunch.planning.layers import Layer
from ckptlaunch.spec import Spec
from ckptlaunch.spec.job_keys import without_derived
from ckptlaunch.spec.layout import SEARCHED_KEYS

# A value on the left that was ours is worked out again when a key on the right changes.
_WORKED_OUT_FROM = {
    "task": ("teacher",),
    "mode": ("model", "quant"),
    "quant": ("model", "mode"),
    "double_quant": ("model",),
    "lora_dropout": ("model", "mode", "lora_targets", "versions"),
    "optimizer": ("versions",),
    "fsdp_version": ("optimizer",),
    "loss": ("trainer", "task", "teacher", "versions"),
    "mixed_precision": ("gpu_type", "dtype"),
    "dtype": (
        "model",
        "mode",
        "quant",
        "gpu_type",
        "mixed_precision",
        "master_weights",
        "strategy",
        "backend",
    ),
    "host_memory": ("gpu_type",),
}


def stored_layers(stored: StoredJob, dropped: Collection[str], *, has_script: bool) -> list[Layer]:
    """The layers of a job file or plan, less the derived keys and those that are `dropped`."""
    values = without_derived(stored.values, stored.origins)
    values = {key: value for key, value in values.items() if key not in dropped}
    # What the plan only assumed must not contradict a script.
    assumed = {key for key in values if has_script and stored.origins.get(key) is Origin.DEFAULT}
    return [
        Layer(Origin.PLAN_DEFAULT, {key: value for key, value in values.items() if key in assumed}),
        Layer(Origin.JOB_FILE, {key: value for key, value in values.items() if key not in assumed}),
    ]


def changed_keys(stored: StoredJob, values: Mapping[str, Any]) -> set[str]:
    """The keys to which something stronger than the plan has given another value."""
    own = without_derived(stored.values, stored.origins)
    return {key for key, value in values.items() if value != own.get(key)}


def stale_keys(stored: StoredJob, changed: Collection[str], *, has_script: bool) -> set[str]:
    """The plan's values that nobody stated, and that followed from one that has changed."""

    def is_worked_out(origin: Origin) -> bool:
        return origin.is_ours or (has_script and origin is Origin.SCRIPT_DEFAULT)

    return {
        key
        for key, origin in stored.origins.items()
        if is_worked_out(origin) and any(source in changed for source in _WORKED_OUT_FROM.get(key, ()))
    }


def planners_choices(stored: StoredJob) -> set[str]:
    return {key for key in SEARCHED_KEYS if stored.origins.get(key) is Origin.PLANNER}


def has_its_precision(stored: StoredJob, spec: Spec) -> bool:
    """Whether a job's tensors are still of the kinds for which the stored plan's choices were made."""
    then = (stored.values.get("mode"), stored.values.get("dtype"), stored.values.get("mixed_precision"))
    return then == (spec.training.mode, spec.layout.dtype, spec.training.mixed_precision)
