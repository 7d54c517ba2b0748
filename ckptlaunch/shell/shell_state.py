"""What a shell knows at one point of a script."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from os.path import commonprefix

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.secrets import learn_from_variables
from ckptlaunch.shell.unresolved import as_written, is_one_mark, is_unresolved, mark

_LONGEST_VALUE = 2**15  # characters
_USUAL_SEPARATORS = " \t\n"
Items = Mapping[str, str]  # an array's, by index. A plain variable has one, at "0"


def items_of(values: Sequence[str]) -> Items:
    return {str(index): value for index, value in enumerate(values)}


@dataclass(kw_only=True)
class State:
    inherited: Mapping[str, str]  # the environment in which the script starts
    folder: str
    arguments: tuple[str, ...]  # $0 first
    variables: dict[str, Items | None] = field(default_factory=dict)  # None where the script has unset one
    exported: frozenset[str] = frozenset()
    exports_all: bool = False  # `set -a`
    output: str = ""  # what has been printed, for a pipe or a $(...)

    def copy(self) -> "State":
        return replace(self, variables=dict(self.variables))

    def items(self, name: str) -> Items | None:
        if name in ("@", "*"):
            return items_of(self.arguments[1:])
        if name == "#":
            return items_of([str(len(self.arguments) - 1)])
        if name.isdecimal():
            return items_of(self.arguments[int(name[:9]) :][:1]) or None
        if name == "PWD":
            return items_of([self.folder])
        if name in self.variables:
            return self.variables[name]
        return items_of([self.inherited[name]]) if name in self.inherited else None

    def value(self, name: str) -> str | None:
        return (self.items(name) or {}).get("0")

    @property
    def separators(self) -> str:
        """The characters at which a value is split into fields."""
        own = self.value("IFS")
        return _USUAL_SEPARATORS if own is None or is_unresolved(own) else own

    def assign(self, name: str, value: str, index: str = "0") -> None:
        written = as_written(value)
        # Its own name says most about a value that is unknown, but a date can be asked for again.
        if is_one_mark(value) and written.startswith(("$(", "`")) and "date" not in written:
            value = mark(f"${name}")
        elif not is_unresolved(value):
            learn_from_variables({name: value})
        self.assign_items(name, {**(self.items(name) or {}), index: value})

    def assign_items(self, name: str, items: Items) -> None:
        if len(" ".join(items.values())) > _LONGEST_VALUE:
            raise InputError(f"{name} grows past {_LONGEST_VALUE:,} characters. Is this a training script?")
        self.variables[name] = items
        if self.exports_all or name in self.inherited:
            self.exported |= {name}

    def forget(self, name: str) -> None:
        self.variables[name] = items_of([mark(f"${name}")])

    def environment(self) -> dict[str, str]:
        """The variables that the script has exported."""
        values = {name: self.value(name) for name in self.variables if name in self.exported}
        return {name: value for name, value in values.items() if value is not None}


def merged_states(states: Sequence[State]) -> State:
    """What is known after any one of several branches. A value on which they differ is unresolved."""
    first = states[0].copy()
    for other in states[1:]:
        for name in dict.fromkeys((*first.variables, *other.variables)):
            one, another = first.items(name), other.items(name)
            first.variables[name] = one if one == another else _shared_start(name, one or {}, another or {})
        first.exported |= other.exported
        if other.folder != first.folder:
            first.folder = mark("$PWD")
        if other.arguments != first.arguments:
            first.arguments = (first.arguments[0], mark("$@"))
        if other.output != first.output:
            first.output = mark("$(...)")
    return first


def _shared_start(name: str, one: Items, another: Items) -> Items:
    """Branches mostly add to a list of flags, so the words before the first difference are kept."""
    unknown = mark(f"${name}")
    if len(one) > 1 or len(another) > 1:
        pairs = zip(one.values(), another.values(), strict=False)
        return items_of([*(same for same, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)), unknown])
    shared = commonprefix([f"{items.get('0', '')} " for items in (one, another)])  # noqa: RUF071
    whole_words = shared[: shared.rfind(" ") + 1]
    return items_of([whole_words + unknown])
