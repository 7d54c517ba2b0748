"""Where each value comes from: flags, the job file, the script, a preset, and the script's library."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckptlaunch.common.errors import InputError
from ckptlaunch.estimate.legacy import PEFT_DEFAULT_TARGETS
from ckptlaunch.job import Job
from ckptlaunch.job.schema import flag, spelled
from ckptlaunch.libraries.arguments import DEFAULT_BATCH, SAME_MEANING, job_keys, readable_job_keys
from ckptlaunch.libraries.optimizers import OPTIMIZERS

if TYPE_CHECKING:
    from ckptlaunch.libraries.script import Script

FLAG, JOB_FILE, SCRIPT, PRESET = "flag", "job file", "script", "preset"
SCRIPT_DEFAULT, MACHINE, DEFAULT, PLANNER = "script default", "this machine", "default", "planner"
ASKED_FOR = (FLAG, JOB_FILE, PRESET)

_SPLIT = ("micro_batch", "grad_accum")
TRL_LENGTH = 1024
# What TRL's ModelConfig gives when none of its flags is passed.
MODEL_CONFIG_DEFAULTS = {
    "mode": "full",
    "dtype": "fp32",
    "lora_targets": (PEFT_DEFAULT_TARGETS,),
    "double_quant": False,
}


@dataclass(frozen=True)
class Request:
    """A job as it was asked for, before any of our defaults."""

    job: Job
    sources: Mapping[str, str]
    script: "Script | None" = None
    changes: tuple[str, ...] = ()  # what a flag changes in the script, as old → new
    # The script's own per-device batch × accumulation, and where that comes from.
    samples_a_rank: tuple[int, str] | None = None
    excluded: Mapping[str, str] = field(default_factory=dict)  # families of strategies, with the reason

    def undescribed(self) -> list[str]:
        """The keys that must come from the user or the script, since our defaults never describe a script."""
        return [key for key in ("model", "mode", "seq_len") if self.script and getattr(self.job, key) is None]


def combine(
    flags: Mapping[str, Any],
    job_file: Mapping[str, Any],
    preset: Mapping[str, Any],
    script: "Script | None" = None,
    *,
    keep_script_settings: bool = False,
    observed: Mapping[str, Any] | None = None,
) -> Request:
    """`observed` holds job keys seen by running the script, which count as set by it."""
    stated: dict[str, Any] = {}
    defaults: dict[str, Any] = {}
    samples = None
    if script is not None:
        stated = _stated_by(script) | dict(observed or {})
        defaults = _library_defaults(script, stated)
        asked = {**job_file, **flags}
        samples = _take_batch(script, stated, defaults, asked, preset, keep_script_settings)
        _refuse_contradictions(job_file, stated, flags)
    values: dict[str, Any] = {}
    sources: dict[str, str] = {}
    layers = {SCRIPT_DEFAULT: defaults, PRESET: preset, SCRIPT: stated, JOB_FILE: job_file, FLAG: flags}
    for source, layer in layers.items():
        for key in _outdated_by(layer, values):
            del values[key], sources[key]
        for key, value in layer.items():
            merges = key in ("env", "versions") and key in values
            values[key], sources[key] = values[key] | value if merges else value, source
    changes = [
        f"{key}: {spelled(old)} → {spelled(values[key])}"
        for key, old in (defaults | stated).items()
        if sources.get(key) in ASKED_FOR
        and not same_value(key, old, values[key])
        and (key in stated or sources[key] == FLAG)
    ]
    return Request(Job(**values), sources, script, tuple(changes), samples)


def _outdated_by(layer: Mapping[str, Any], weaker: Mapping[str, Any]) -> set[str]:
    """Weaker values that only made sense beside one that this layer replaces, as in a stored plan."""
    follows = {
        "gpus": ("nodes", "grad_accum"),
        "gpu_type": ("gpu_memory", "gpu_link", "node_link", "host_link"),
        "strategy": ("backend",),
        "mode": ("quant",),
        "global_batch": ("grad_accum",),
        "micro_batch": ("grad_accum",) if "global_batch" in weaker else (),
        "grad_accum": ("global_batch",) if "micro_batch" in weaker else (),
    }
    replaced = [key for key in follows if key in layer and key in weaker and layer[key] != weaker[key]]
    outdated = {other for key in replaced for other in follows[key] if other in weaker and other not in layer}
    return outdated if "global_batch" in weaker else outdated - {"grad_accum"}


def _stated_by(script: "Script") -> dict[str, Any]:
    stated = job_keys(script.settings())
    if "per_device_eval_batch_size" not in script.settings():
        stated.pop("eval_batch", None)  # the Trainer's 8 is nobody's choice, so the plan may lower it
    facts = {"trainer": script.trainer, "task": script.task}
    if "prepare_model_for_kbit_training" in script.names:
        stated["kbit_upcast"] = True
    return stated | {key: value for key, value in facts.items() if value}


def _library_defaults(script: "Script", stated: Mapping[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    if stated.get("trainer") == "trl":
        defaults |= {"seq_len": TRL_LENGTH, "mixed_precision": "bf16", "activation_checkpointing": "full"}
    elif stated.get("trainer") == "transformers":
        defaults |= {"mixed_precision": "no", "activation_checkpointing": "none"}
    elif stated.get("trainer") == "custom":
        defaults["keep_logits"] = True  # `outputs = model(...)` is how most loops are written
        clipping = script.settings().get("max_grad_norm")
        if isinstance(clipping, int | float):
            defaults["deepspeed"] = {"gradient_clipping": clipping}
    if script.has_model_config:
        defaults |= MODEL_CONFIG_DEFAULTS
        if script.settings().get("dtype") == "auto":
            del defaults["dtype"]
    declared = {name: value for name, value in script.flag_defaults.items() if name in SAME_MEANING}
    if declared.get("optim") not in OPTIMIZERS:  # a flag of its own, with names of its own
        declared.pop("optim", None)
    return defaults | readable_job_keys(
        declared | ({"use_peft": False} if "use_peft" in script.switches else {})
    )


def _take_batch(
    script: "Script",
    stated: dict[str, Any],
    defaults: dict[str, Any],
    asked: Mapping[str, Any],
    preset: Mapping[str, Any],
    keep_script_settings: bool,
) -> tuple[int, str] | None:
    """Unpins the script's split and checkpointing, unless they must be kept. Returns its samples a rank."""
    custom = stated.get("trainer") in ("custom", None)
    if not custom:
        defaults.update({"micro_batch": DEFAULT_BATCH, "grad_accum": 1} | defaults)
    else:
        defaults.setdefault("grad_accum", 1)
        if "micro_batch" not in {**defaults, **stated, **preset, **asked} and "global_batch" not in asked:
            own = script.flag_defaults | script.settings()
            defaults["micro_batch"] = own.get("batch_size") or 1  # checked against the first real batch
    micro_batch, grad_accum = ((defaults | stated).get(key) for key in _SPLIT)
    source = SCRIPT if not stated.keys().isdisjoint(_SPLIT) else SCRIPT_DEFAULT
    split_is_free = not custom and stated.get("task", "sft") in ("sft", "dpo")
    kept: tuple[str, ...]
    kept = ("activation_checkpointing", *_SPLIT) if keep_script_settings else () if split_is_free else _SPLIT
    if "global_batch" in asked:
        kept = tuple(key for key in kept if key != "grad_accum")
    for key in {"activation_checkpointing", *_SPLIT}.difference(kept):
        stated.pop(key, None)
        defaults.pop(key, None)
    return (int(micro_batch) * grad_accum, source) if micro_batch and grad_accum and not custom else None


def _refuse_contradictions(
    job_file: Mapping[str, Any], stated: Mapping[str, Any], flags: Mapping[str, Any]
) -> None:
    for key in stated.keys() & job_file.keys() - flags.keys():
        if not same_value(key, job_file[key], stated[key]):
            raise contradiction(key, job_file[key], stated[key])


def contradiction(key: str, in_job_file: Any, in_script: Any) -> InputError:
    return InputError(
        f"The job file says {key}: {spelled(in_job_file)}, but the script sets {spelled(in_script)}. "
        f"Remove one of them, or pass {flag(key)} to overrule both."
    )


def same_value(key: str, one: Any, other: Any) -> bool:
    if one is None or other is None:
        return one is other
    if key in ("model", "teacher"):
        return Path(one).resolve() == Path(other).resolve()
    return sorted(one) == sorted(other) if isinstance(one, tuple) else bool(one == other)
