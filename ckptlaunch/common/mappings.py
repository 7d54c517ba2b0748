"""Read and merge nested mappings, such as configs."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from ckptlaunch.common.documents import parse_document
from ckptlaunch.common.errors import InputError


def section(config: Mapping[str, Any], *path: str) -> Mapping[str, Any]:
    """A nested mapping of a config, or an empty one where it is missing or is something else."""
    for key in path:
        value = config.get(key)
        config = value if isinstance(value, Mapping) else {}
    return config


def merged(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `overrides` laid over it, section by section."""
    result = dict(base)
    for key, value in overrides.items():
        both_are_sections = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both_are_sections else value
    return result


def added_up(parts: Iterable[Mapping[str, Any]], source: str, within: str = "") -> dict[str, Any]:
    """All the parts in one mapping, section by section. Two values for one key are an error."""
    total: dict[str, Any] = {}
    for part in parts:
        for key, value in part.items():
            earlier = total.setdefault(key, value)
            if earlier == value:
                continue
            if not (isinstance(earlier, Mapping) and isinstance(value, Mapping)):
                raise InputError(f"{source} gives {within}{key} two different values. Keep one.")
            total[key] = added_up((earlier, value), source, f"{within}{key}.")
    return total


def json_mapping(value: Any) -> dict[str, Any] | None:
    """The mapping that a value is, or that it holds as JSON text. None if it is anything else."""
    try:
        # Text is read back through our own limits on depth and size.
        found = parse_document(json.dumps(json.loads(value)), "").data if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None
