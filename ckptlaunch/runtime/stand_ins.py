"""Replace an attribute of one object. `common.patching` is for a library's classes and modules."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

from torch import nn


@contextmanager
def replaced_on(instance: object, name: str, value: Any) -> Iterator[None]:
    own = vars(instance).get(name)
    vars(instance)[name] = value
    try:
        yield
    finally:
        del vars(instance)[name]
        if own is not None:
            vars(instance)[name] = own


class Disguised:
    """Answers as an object does, but for some attributes."""

    def __init__(self, real: object, **attributes: Any) -> None:
        vars(self).update(attributes)
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class ForwardStandIn:
    """Takes the place of one module's `forward`, so that the hooks of FSDP and DeepSpeed stay outside it.

    It is an object rather than a closure so that a copy of the module gets one bound to the copy.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._instance_forward: Callable[..., Any] | None = vars(module).get("forward")

    @classmethod
    def of(cls, module: nn.Module) -> Self | None:
        """It is also kept apart from `forward`, which other libraries may wrap again."""
        return vars(module).get(cls.__name__)

    @classmethod
    def put_on(cls, module: nn.Module) -> Self:
        """Returns the one that the module has, if it has one."""
        stand_in = cls.of(module)
        if stand_in is None:
            stand_in = vars(module)["forward"] = vars(module)[cls.__name__] = cls(module)
        return stand_in

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The plain forward, under the name that `inspect.signature` follows."""
        return self._instance_forward or partial(type(self._module).forward, self._module)
