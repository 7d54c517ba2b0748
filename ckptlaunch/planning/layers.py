"""Stack the sources of a job's values, so that each key comes from the strongest one that has it."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ckptlaunch.job.origin import Origin

_WEAKEST_FIRST = (
    Origin.SCRIPT_DEFAULT,
    Origin.PRESET,
    Origin.STORED_PLAN,
    Origin.SCRIPT,
    Origin.JOB_FILE,
    Origin.CONFIG_FILES,
    Origin.COMMAND,
    Origin.PYTHON,
    Origin.FLAG,
)
_MERGED_KEYS = ("env", "versions")  # a stronger layer adds to these mappings, and does not replace them
# A new value on the left makes a weaker layer's values on the right meaningless.
_OUTDATES = {
    "gpus": ("nodes",),
    "gpu_type": ("gpu_memory", "gpu_context", "gpu_tflops", "gpu_link", "node_link", "host_link", "price"),
    "strategy": ("backend",),
    "mode": ("quant",),
}


class Layer(NamedTuple):
    """The clean job values of one source."""

    origin: Origin
    values: Mapping[str, Any]


class Stacked(NamedTuple):
    values: dict[str, Any]
    origins: dict[str, Origin]


def stack(layers: Iterable[Layer]) -> Stacked:
    values: dict[str, Any] = {}
    origins: dict[str, Origin] = {}
    for layer in sorted(layers, key=lambda layer: _WEAKEST_FIRST.index(layer.origin)):
        for key in _outdated_by(layer.values, values):
            del values[key], origins[key]
        for key, value in layer.values.items():
            values[key] = values[key] | value if key in _MERGED_KEYS and key in values else value
            origins[key] = layer.origin
    return Stacked(values, origins)


def _outdated_by(stronger: Mapping[str, Any], weaker: Mapping[str, Any]) -> set[str]:
    """The weaker values that only made sense beside one that is now replaced."""
    replaced = {key for key, value in stronger.items() if key in weaker and weaker[key] != value}
    outdated = {other for key in replaced for other in _OUTDATES.get(key, ())}
    # One term of global_batch = gpus × micro_batch × grad_accum must give way to a new value of another.
    if "global_batch" in weaker and replaced & {"gpus", "context_parallel", "global_batch", "micro_batch"}:
        outdated.add("grad_accum")
    if "micro_batch" in weaker and "grad_accum" in replaced:
        outdated.add("global_batch")
    return {key for key in outdated if key in weaker and key not in stronger}
