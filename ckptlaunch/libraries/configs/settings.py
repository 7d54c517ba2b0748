"""A setting, which knows the file and line where it stands, and a config, which is a mapping of them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckptlaunch.common.documents import Document, KeyPath, typed
from ckptlaunch.common.errors import InputError
from ckptlaunch.common.mappings import json_mapping, section
from ckptlaunch.job.values import boolean


class Setting(NamedTuple):
    """A key's value and where it stands. The readings give None for a value that is absent or of another kind."""

    path: KeyPath
    value: Any
    file: str
    line: int | None
    given: bool = True

    def holding(self, value: Any) -> "Setting":
        """The same place, with what its value means or with the default that stands in for it."""
        return self._replace(value=value)

    @property
    def key(self) -> str:
        return self.path[-1]

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def switch(self) -> bool | None:
        try:
            return boolean(self.value)
        except InputError:
            return None

    @property
    def number(self) -> float | None:
        value = typed(self.value.strip()) if isinstance(self.value, str) else self.value
        return value if isinstance(value, int | float) and not isinstance(value, bool) else None

    @property
    def whole(self) -> int | None:
        number = self.number
        return int(number) if number is not None and abs(number) < 2**63 and number == int(number) else None

    @property
    def positive(self) -> int | None:
        return self.whole if (self.whole or 0) > 0 else None

    def choice(self, names: tuple[str, ...], numbered: bool = False) -> str | None:
        """Its name among `names`, in any letter case, or by its number from 1."""
        if numbered and self.whole in range(1, len(names) + 1):
            return names[(self.whole or 0) - 1]
        return next((name for name in names if name.lower() == str(self.value).lower()), None)


@dataclass(frozen=True)
class Config:
    """A mapping of settings: a file, a part of one, or flags."""

    name: str
    data: Mapping[str, Any]
    lines: Mapping[KeyPath, int] = field(default_factory=dict)
    # Settings that stand elsewhere under another name, as DeepSpeed's do in an accelerate config.
    moved: Mapping[KeyPath, Setting] = field(default_factory=dict)

    @classmethod
    def of(cls, document: Document) -> "Config":
        return cls(document.name, document.data, {(): 1, **document.lines})

    @classmethod
    def inside(cls, setting: Setting) -> "Config":
        """The mapping that a setting holds, perhaps as JSON. All its keys are placed on the setting's line."""
        return cls(
            setting.file, json_mapping(setting.value) or {}, {(): setting.line} if setting.line else {}
        )

    def at(self, *path: str) -> Setting:
        """The setting at a path of keys. An absent one is placed on the line of its nearest parent."""
        parent = section(self.data, *path[:-1])
        if path in self.moved:
            return self.moved[path].holding(parent.get(path[-1]))
        placed = path
        while placed and placed not in self.lines:
            placed = placed[:-1]
        return Setting(path, parent.get(path[-1]), self.name, self.lines.get(placed), path[-1] in parent)

    def settings(self, *path: str) -> Iterator[Setting]:
        return (self.at(*path, key) for key in section(self.data, *path))

    def leaves(self, *path: str) -> Iterator[Setting]:
        for setting in self.settings(*path):
            is_section = isinstance(setting.value, dict) and setting.value
            yield from self.leaves(*path, setting.key) if is_section else [setting]

    def within(self, key: str) -> "Config":
        lines = {path[1:]: line for path, line in self.lines.items() if path[:1] == (key,)}
        return Config(self.name, section(self.data, key), lines)
