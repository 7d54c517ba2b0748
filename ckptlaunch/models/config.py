"""Checked access to the numbers in a model's config.json."""

from collections.abc import Mapping
from typing import Any

from ckptlaunch.common.errors import InputError, shown

LARGEST_SIZE = 2**24


class Config:
    def __init__(self, name: str, values: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self.name = name
        self.values = {**defaults, **values}

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    def size(self, key: str, default: int | None = None, largest: int = LARGEST_SIZE) -> int:
        value = self.values.get(key)
        if value is None and default is not None:
            return default
        if isinstance(value, str) and value.isdecimal() and len(value) < 10:
            value = int(value)
        if (
            isinstance(value, bool)
            or not isinstance(value, int | float)
            or not 1 <= value <= largest
            or value % 1
        ):
            raise InputError(
                f"model: {key} in the config of {self.name} should be a whole number from 1 to {largest:,}, "
                f"not {shown(value)}. Fix the config.json."
            )
        return int(value)

    def optional_size(self, key: str) -> int:
        return self.size(key) if self.values.get(key) else 0

    def is_on(self, key: str) -> bool:
        return bool(self.values.get(key))

    def rotary_share(self, default: float) -> float:
        rope = self.values.get("rope_parameters")
        settings = {**self.values, **(rope if isinstance(rope, dict) else {})}
        share = settings.get("partial_rotary_factor", settings.get("rotary_pct"))
        return share if isinstance(share, int | float) and 0 < share <= 1 else default
