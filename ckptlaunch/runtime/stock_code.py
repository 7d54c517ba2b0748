"""Tell the libraries' own code from a script's, even where the script has patched a library."""

import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

_LIBRARIES = frozenset(
    {"torch", "transformers", "trl", "peft", "accelerate", "deepspeed", "bitsandbytes", "liger_kernel"}
    | {"kernels", "ckptlaunch", "contextlib", "functools"}
)


def is_stock_class(kind: type) -> bool:
    return _is_library(kind.__module__)


def is_stock(function: Any) -> bool:
    """Whether a callable and all that it wraps were written in a library. `functools.wraps` hides nothing."""
    return all(_is_library(_home(layer)) for layer in _layers(function))


def names_used(function: Any) -> set[str]:
    """The attributes, globals, arguments and strings that a function's code mentions."""
    codes = [layer.__code__ for layer in _layers(function) if hasattr(layer, "__code__")]
    names: set[str] = set()
    while codes:
        code = codes.pop()
        names.update(code.co_names, code.co_varnames)
        names.update(constant for constant in code.co_consts if isinstance(constant, str))
        codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return names


def own_methods(instance: object) -> dict[str, Any]:
    """The methods that a script has given an object: in a subclass, in the library's class, or on the object."""
    kind = type(instance)
    methods = {
        name: method
        for name in dir(kind)
        if inspect.isfunction(method := inspect.getattr_static(kind, name, None))
        and not name.startswith("__")
    }
    methods |= {name: method for name, method in vars(instance).items() if name in methods}
    return {name: method for name, method in methods.items() if not is_stock(method)}


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _home(layer: Any) -> str:
    """The module in which a callable was written."""
    return str(layer.__globals__.get("__name__")) if inspect.isfunction(layer) else type(layer).__module__


def _layers(function: Any) -> Iterator[Any]:
    while function is not None:
        if isinstance(function, functools.partial):
            function = function.func
        elif inspect.ismethod(function):
            function = function.__func__
        else:
            yield function
            function = getattr(function, "__wrapped__", None)
