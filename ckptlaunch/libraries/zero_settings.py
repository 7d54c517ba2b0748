"""The ZeRO settings that move memory: ours, DeepSpeed's defaults, and a job's overrides."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.mappings import section
from ckptlaunch.job.strategies import Strategy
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


def auto_sizes(hidden: int) -> dict[str, int]:
    """What transformers puts in place of "auto"."""
    return {
        "reduce_bucket_size": hidden * hidden,
        "stage3_prefetch_bucket_size": int(0.9 * hidden * hidden),
        "stage3_param_persistence_threshold": 10 * hidden,
    }


def zero_settings(overrides: Mapping[str, Any], hidden: int) -> ZeroSettings:
    """A job's settings: buckets sized for the model, unless its `deepspeed` overrides set them."""
    settings: dict[str, Any] = auto_sizes(hidden) | {"overlap_comm": True}
    for key, value in _written_in(overrides).items():
        if value != "auto":
            settings[key] = _parsed(key, value)
    return ZeroSettings(**settings)


def as_overrides(config: Mapping[str, Any], strategy: Strategy) -> dict[str, Any]:
    """The overrides that give a job a whole config's settings. Ours are not DeepSpeed's defaults, so all are there."""
    settings: dict[str, Any] = ZeroSettings(overlap_comm=strategy.shards_weights)._asdict()
    for key, value in _written_in(config).items():
        if value == "auto" and key in auto_sizes(hidden=1):
            settings[key] = value
        else:
            with contextlib.suppress(InputError):  # a rule reports it
                settings[key] = _parsed(key, value)
    # 0 and 1 both make a group of each tensor.
    settings["sub_group_size"] = max(settings["sub_group_size"], 1)
    return {"zero_optimization": settings}


def _written_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a config states. DeepSpeed takes those of stage 3 with or without their prefix."""
    zero = section(config, "zero_optimization")
    written = {key: zero.get(key, zero.get(key.removeprefix("stage3_"))) for key in ZeroSettings._fields}
    return {key: value for key, value in written.items() if value is not None}


def _parsed(key: str, value: Any) -> Any:
    parse = boolean if isinstance(ZeroSettings._field_defaults[key], bool) else _elements
    try:
        return parse(value)
    except InputError as error:
        raise InputError(f"deepspeed: zero_optimization.{key}: {error}") from None
