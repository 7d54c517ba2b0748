"""A job while its defaults are being filled in."""

from dataclasses import dataclass, field
from typing import Any

from ckptlaunch.job.origin import Origin


@dataclass
class Draft:
    values: dict[str, Any]
    origins: dict[str, Origin]
    notes: list[str] = field(default_factory=list)  # the assumptions that the user should hear of
    overridden: list[str] = field(default_factory=list)  # the keys that the job's overrides have set

    def __getitem__(self, key: str) -> Any:
        """A key's value, or None while it is open."""
        return self.values.get(key)

    def set(self, key: str, value: Any, origin: Origin) -> None:
        self.values[key] = value
        self.origins[key] = origin

    def default(self, key: str, value: Any, origin: Origin = Origin.DEFAULT) -> None:
        """Sets a key if it is still open."""
        if self[key] is None:
            self.set(key, value, origin)
