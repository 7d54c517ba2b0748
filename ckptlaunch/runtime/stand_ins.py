"""Replace one object's method for a while. `common.patching` is for a library's classes and modules."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced_on(instance: object, name: str, function: Callable[..., Any]) -> Iterator[None]:
    own = vars(instance).get(name)
    vars(instance)[name] = function
    try:
        yield
    finally:
        del vars(instance)[name]
        if own is not None:
            vars(instance)[name] = own
