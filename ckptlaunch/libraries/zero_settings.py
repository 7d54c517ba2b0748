"""The ZeRO settings that move memory: ours, DeepSpeed's defaults, and a job's overrides."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptlaunch.common.errors import InputError
from ckptlaunch.job.values import boolean, count

_elements = count(0, 2**63)


class ZeroSettings(NamedTuple):
    """Keys of `zero_optimization`. Sizes are in elements, and the defaults are DeepSpeed's."""

    overlap_comm: bool = False
    contiguous_gradients: bool = True
    reduce_bucket_size: int = 500_000_000
    sub_group_size: int = 1_000_000_000
    stage3_prefetch_bucket_size: int = 50_000_000
    stage3_param_persistence_threshold: int = 100_000
    stage3_max_live_parameters: int = 1_000_000_000
    stage3_max_reuse_distance: int = 1_000_000_000


def zero_stage(strategy: str) -> int:
    return int(strategy[-1]) if strategy.startswith("zero") else 0


def auto_sizes(hidden: int) -> dict[str, int]:
    """What transformers puts in place of "auto"."""
    return {
        "reduce_bucket_size": hidden * hidden,
        "stage3_prefetch_bucket_size": int(0.9 * hidden * hidden),
        "stage3_param_persistence_threshold": 10 * hidden,
    }


def zero_settings(overrides: Mapping[str, Any], hidden: int) -> ZeroSettings:
    """Buckets sized for the model, unless the job's `deepspeed` overrides set them."""
    settings: dict[str, Any] = auto_sizes(hidden) | {
        "overlap_comm": True,
    }
    for key, value in section(overrides, "zero_optimization").items():
        if key in ZeroSettings._fields and value not in ("auto", None):
            parse = boolean if isinstance(ZeroSettings._field_defaults[key], bool) else _elements
            try:
                settings[key] = parse(value)
            except InputError as error:
                raise InputError(f"deepspeed: zero_optimization.{key}: {error}") from None
    return ZeroSettings(**settings)


def section(config: Mapping[str, Any], *path: str) -> Mapping[str, Any]:
    """A nested mapping of a config, or an empty one where it is missing or is something else."""
    for key in path:
        value = config.get(key)
        config = value if isinstance(value, Mapping) else {}
    return config
