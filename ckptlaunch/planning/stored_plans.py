"""Use a stored plan as a job file. What ckptlaunch worked out for it holds only while its reasons do."""

from collections.abc import Collection

from ckptlaunch.hardware.measurements import MEASURED_KEYS
from ckptlaunch.job.job_files import StoredJob
from ckptlaunch.job.origin import Origin
from ckptlaunch.planning.layers import Layer, Stacked
from ckptlaunch.spec import Spec
from ckptlaunch.spec.job_keys import without_derived
from ckptlaunch.spec.layout import SEARCHED_KEYS

WHICH_CARDS = ("gpu_type", "gpus", "nodes")
OVERRIDE_KEYS = ("accelerate", "deepspeed")
BY_THE_SEARCH = (Origin.PLANNER, Origin.STORED_PLAN)  # this one, or the one that made a stored plan

# A value on the left that was ours is worked out again when a key on the right changes.
_WORKED_OUT_FROM = {
    "task": ("teacher", "model"),
    "labels": ("model", "task"),
    "trainer": ("task", "completion_len"),
    "seq_len": ("task", "completion_len", "versions"),
    **dict.fromkeys(("completion_len", "num_generations", "iterations", "reference"), ("task", "versions")),
    **dict.fromkeys(("gather_for_generation", "padded", "eval_batch"), ("task", "completion_len")),
    "mode": ("model", "quant"),
    "quant": ("model", "mode"),
    "double_quant": ("model",),
    "lora_targets": ("model", "mode"),
    "lora_dropout": ("model", "mode", "lora_targets", "versions"),
    "train_vision": ("mode", "model", "quant", "lora_targets"),
    "adapter_dtype": ("mode", "master_weights", "dtype", "mixed_precision", "gpu_type"),
    "optimizer": ("versions", "deepspeed"),
    "fsdp_version": ("optimizer", "accelerate"),
    "loss": ("trainer", "task", "teacher", "versions", "kernels"),
    "kernels": ("loss", "trainer", "task", "teacher", "versions", "gpu_type", "env"),
    "headroom": ("gpu_type", "env", "vllm", "vllm_sleep"),
    **dict.fromkeys(("vllm_gpus", "vllm_tensor_parallel"), ("vllm", "model", *WHICH_CARDS)),
    **dict.fromkeys(("vllm_memory", "vllm_sleep"), ("vllm", "vllm_tensor_parallel")),
    "mixed_precision": ("gpu_type", "dtype", *OVERRIDE_KEYS),
    "dtype": (
        "model",
        "mode",
        "quant",
        "gpu_type",
        "mixed_precision",
        "master_weights",
        "strategy",
        "backend",
        *OVERRIDE_KEYS,
    ),
    "host_memory": ("gpu_type",),
    "tokens": (
        "dataset",
        "epochs",
        "model",
        "task",
        "seq_len",
        "completion_len",
        "num_generations",
        "iterations",
        "images",
    ),
    **dict.fromkeys(MEASURED_KEYS, WHICH_CARDS),
}


def stored_layers(stored: StoredJob, dropped: Collection[str]) -> list[Layer]:
    """The layers of a job file or plan, less the derived keys and those that are `dropped`."""
    values = without_derived(stored.values, stored.origins)
    values = {key: value for key, value in values.items() if key not in dropped}
    ours = {key for key, origin in stored.origins.items() if origin.is_ours}
    return [
        Layer(Origin.STORED_PLAN, {key: value for key, value in values.items() if key in ours}),
        Layer(Origin.JOB_FILE, {key: value for key, value in values.items() if key not in ours}),
    ]


def changed_keys(stored: StoredJob, stacked: Stacked) -> set[str]:
    """The keys to which something stronger than the plan has given another value."""
    own = without_derived(stored.values, stored.origins)
    return {key for key, value in stacked.values.items() if value != own.get(key)}


def stale_keys(stored: StoredJob, stacked: Stacked, *, has_script: bool) -> set[str]:
    """The plan's values that the user did not state, and that followed from one that has changed."""
    changed = changed_keys(stored, stacked)
    stale = {key for key, sources in _WORKED_OUT_FROM.items() if changed.intersection(sources)}
    if "grad_accum" in changed and stacked.origins.get("micro_batch") is Origin.STORED_PLAN:
        stale.add("micro_batch")  # it gives way, so that the global batch need not
    if stored.values.get("gpu_type") == "cpu" and changed & {"gpus", "nodes", "host_memory"}:
        stale.add("gpu_memory")  # a CPU rank's share of the host

    def can_be_worked_out(origin: Origin) -> bool:
        return origin.is_ours or (has_script and origin is Origin.SCRIPT_DEFAULT)

    stale = {key for key, origin in stored.origins.items() if key in stale and can_be_worked_out(origin)}
    batch_origin = stored.origins.get("global_batch")
    if has_script and "gpus" in changed and batch_origin and batch_origin.is_scripts_own:
        stale |= {"global_batch", *({"grad_accum"} & planners_choices(stored))}
    if has_script and "gpus" in changed and stored.origins.get("generation_batch") is Origin.SCRIPT:
        stale.add("generation_batch")
    return stale


def planners_choices(stored: StoredJob) -> set[str]:
    return {key for key, origin in stored.origins.items() if key in SEARCHED_KEYS and origin.is_ours}


def has_its_precision(stored: StoredJob, spec: Spec) -> bool:
    """Whether a job's tensors are still of the kinds for which the stored plan's choices were made."""
    then = (stored.values.get("mode"), stored.values.get("dtype"), stored.values.get("mixed_precision"))
    return then == (spec.training.mode, spec.layout.dtype, spec.training.mixed_precision)
