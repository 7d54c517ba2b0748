"""The environment variables by which torch's allocator and transformers' hub kernels are switched."""

import re
from collections.abc import Mapping

# The older name and the newer. torch's releases differ in which one they prefer.
ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
HUB_KERNELS = "USE_HUB_KERNELS"  # transformers' switch, which also rules out a flash attention from the hub
KEEP_PLAIN_LAYERS = "DISABLE_KERNEL_MAPPING"  # the `kernels` package's, which leaves attention alone

_EXPANDABLE_SEGMENTS = re.compile(r"expandable_segments\s*:\s*(\w+)", re.IGNORECASE)
_TRUE = ("true", "1", "y", "yes", "on")


def allocator_variable(variables: Mapping[str, str]) -> str | None:
    """The name of the one that is set."""
    return next((name for name in ALLOCATOR_VARIABLES if name in variables), None)


def expandable_segments(variables: Mapping[str, str]) -> bool | None:
    """Whether the variables turn them on, or None if they set no option of the allocator at all."""
    options = [
        _EXPANDABLE_SEGMENTS.search(variables[name]) for name in ALLOCATOR_VARIABLES if name in variables
    ]
    if not options:
        return None
    return all(option is not None and option[1].lower() == "true" for option in options)


def without_expandable_segments(variables: Mapping[str, str]) -> dict[str, str]:
    """New values for the allocator's variables, which keep its other options."""
    return {
        name: _EXPANDABLE_SEGMENTS.sub("expandable_segments:False", variables[name])
        for name in ALLOCATOR_VARIABLES
        if name in variables
    }


def hub_kernels_turned_off_by(variables: Mapping[str, str]) -> str | None:
    """The name of the variable that turns them off, if one does."""
    if variables.get(HUB_KERNELS, "1").lower() not in _TRUE:
        return HUB_KERNELS
    return KEEP_PLAIN_LAYERS if variables.get(KEEP_PLAIN_LAYERS, "0") != "0" else None
