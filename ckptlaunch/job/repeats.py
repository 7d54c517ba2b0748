"""A flag that is given several times adds up, or is an error. No value is dropped in silence."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.mappings import added_up
from ckptlaunch.job.schema import flag, parse_value

KEYS_THAT_ADD_UP = (
    "reward_models",
    "lora_targets",
    "lora_modules_to_save",
    "understood",
    "versions",
    "offload",
    "accelerate",
    "deepspeed",
    "env",
    "required_env",
    "slurm",
)


def parse_repeated(name: str, given: Iterable[Any]) -> Any:
    """The clean value of a key that adds up, from each time that it was given."""
    parts = [parse_value(name, value) for value in given]
    if name == "slurm":
        return _joined_slurm(parts)
    if isinstance(parts[0], Mapping):
        return added_up(parts, flag(name))
    if any(parts) and not all(parts):
        raise InputError(f"{flag(name)} is given both as none and with names. Keep one.")
    return parse_value(name, [item for part in parts for item in part])


def _joined_slurm(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {
        "setup": [line for part in parts for line in part["setup"]],
        "options": added_up((part["options"] for part in parts), "--slurm-option"),
    }
