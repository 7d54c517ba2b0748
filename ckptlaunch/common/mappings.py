"""Read and merge nested mappings, such as configs."""

import json
from collections.abc import Mapping
from typing import Any

from ckptlaunch.common.documents import parse_document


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


def json_mapping(value: Any) -> dict[str, Any] | None:
    """The mapping that a value is, or that it holds as JSON text. None if it is anything else."""
    try:
        # Text is read back through our own limits on depth and size.
        found = parse_document(json.dumps(json.loads(value)), "").data if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None
