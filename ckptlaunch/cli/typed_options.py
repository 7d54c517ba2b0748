"""A command's options, written back as they would be typed."""

from collections.abc import Mapping
from typing import Any

from ckptlaunch.job.schema import flag


def given_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that were given, less the ones about SLURM."""
    return {
        name: value for name, value in options.items() if value not in (None, False) and "slurm" not in name
    }


def typed_words(options: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in options.items():
        for each in value if isinstance(value, tuple) else [value]:
            words += [flag(name)] if each is True else [flag(name), str(each)]
    return words
