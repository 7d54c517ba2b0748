"""The job keys that an accelerate config and a DeepSpeed config stand for."""

from collections.abc import Mapping
from typing import Any

from ckptlaunch.job.schema import parse_value
from ckptlaunch.job.values import word
from ckptlaunch.libraries.zero_settings import section

FSDP1_STRATEGIES = {"fsdp": "FULL_SHARD", "fsdp-grad-op": "SHARD_GRAD_OP", "fsdp-hybrid": "HYBRID_SHARD"}
_FSDP_STRATEGY = {name.lower(): strategy for strategy, name in FSDP1_STRATEGIES.items()}
_FSDP_STRATEGY |= {
    "1": "fsdp",
    "2": "fsdp-grad-op",
    "4": "fsdp-hybrid",
    "true": "fsdp",
    "false": "fsdp-grad-op",
}


def stated_keys(accelerate: Mapping[str, Any], deepspeed: Mapping[str, Any]) -> dict[str, Any]:
    """Only what the two mappings state, with none of the libraries' defaults."""
    fsdp, zero = section(accelerate, "fsdp_config"), section(deepspeed, "zero_optimization")
    keys = {
        "gpus": accelerate.get("num_processes"),
        "nodes": accelerate.get("num_machines"),
        "mixed_precision": accelerate.get("mixed_precision"),
        "fsdp_version": fsdp.get("fsdp_version"),
        "micro_batch": deepspeed.get("train_micro_batch_size_per_gpu"),
        "grad_accum": deepspeed.get("gradient_accumulation_steps"),
        "global_batch": deepspeed.get("train_batch_size"),
        "strategy": _FSDP_STRATEGY.get(
            word(fsdp.get("fsdp_sharding_strategy", fsdp.get("fsdp_reshard_after_forward")))
        ),
    }
    for precision in ("bf16", "fp16"):
        if word(section(deepspeed, precision).get("enabled")) == "true":
            keys["mixed_precision"] = precision
    if zero.get("stage") not in (None, "auto"):
        keys["strategy"] = f"zero{zero['stage']}"
    if "fsdp_offload_params" in fsdp:
        keys["offload"] = ["optimizer", "params"] if word(fsdp["fsdp_offload_params"]) == "true" else []
    devices = {"optimizer": section(zero, "offload_optimizer"), "params": section(zero, "offload_param")}
    if any("device" in settings for settings in devices.values()):
        keys["offload"] = [
            name for name, settings in devices.items() if settings.get("device") in ("cpu", "nvme")
        ]
    return {key: parse_value(key, value) for key, value in keys.items() if value not in (None, "auto")}


def merged(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in overrides.items():
        both = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both else value
    return result
