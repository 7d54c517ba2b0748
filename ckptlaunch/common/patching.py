"""The one way to patch a library. It fails loudly when a name has moved.

A target is written as `"module:name"` or `"module:Class.name"`. Its module is imported only when it is patched.
The last part may be a regular expression, which must match at least one name.

    @patching.around("accelerate:Accelerator.prepare")
    def prepare(original, accelerator, *objects): ...

    with patching.replace("torch.nn.functional:dropout", by=fused_dropout):
        ...

A patch takes effect at once. It lasts for the process, or to the end of a `with` block that is given it.
A later patch of the same name goes around an earlier one. Classmethods and staticmethods keep their kind.

Write targets out in the call, or as constants of the module: a test reads them from the source, and resolves each.
Put the patch of a name that only some releases have under `if installed_has("a row of libraries/versions.py"):`.
"""

import functools
import importlib
import inspect
import platform
import re
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from ckptlaunch.common.tested import TESTED

Function = Callable[..., Any]


class MissingNameError(Exception):
    """The installed library lacks a name that ckptlaunch needs. The message gives the fix."""

    def __init__(self, target: str) -> None:
        from importlib import metadata  # slow to import, and seldom needed

        library = re.split(r"[.:]", target)[0]
        try:
            release = f"{library} {metadata.version(library)}"
        except metadata.PackageNotFoundError:  # it is part of Python
            release = f"Python {platform.python_version()}"
        fix = "go back to an older release"
        if library in TESTED:
            fix = f"run `pip install {library}=={TESTED[library]}`"
        name = target.replace(":", ".")
        super().__init__(f"{release} has no {name}, which ckptlaunch needs. Upgrade ckptlaunch, or {fix}.")


def around(*targets: str) -> Callable[[Function], ExitStack]:
    """Decorates a function to be called in place of each target, with the original as its first argument."""

    def install(wrapper: Function) -> ExitStack:
        def wrap(original: Function) -> Function:
            @functools.wraps(original)
            def patched(*args: Any, **kwargs: Any) -> Any:
                return wrapper(original, *args, **kwargs)

            return patched

        return decorate(*targets, by=wrap)

    return install


def replace(*targets: str, by: Function) -> ExitStack:
    """Puts a function in place of each target."""
    return decorate(*targets, by=lambda original: by)


def decorate(*targets: str, by: Callable[[Function], Function]) -> ExitStack:
    """Puts `by(original)` in place of each target. Closing the result puts the originals back."""
    places = [place for target in targets for place in resolve(target)]
    undo = ExitStack()
    for owner, name in places:
        original = _stored(owner, name)
        if name in vars(owner):
            undo.callback(setattr, owner, name, original)
        else:  # it is inherited, or a module supplies it on demand
            undo.callback(delattr, owner, name)
        if isinstance(original, classmethod | staticmethod):
            setattr(owner, name, type(original)(by(original.__func__)))
        else:
            setattr(owner, name, by(original))
    return undo


def swap(module: ModuleType, name: str, *, by: Function) -> ExitStack:
    """Puts a function in place of one that the caller has found in a model's own file.

    Its name is known only at run time, so no test can look it up. Closing the result puts the original back.
    """
    undo = ExitStack()
    undo.callback(setattr, module, name, getattr(module, name))
    setattr(module, name, by)
    return undo


def look_up(target: str) -> Any:
    """Returns a library's private object, unpatched. Unlike an import, it fails with the same clear message."""
    [(owner, name)] = resolve(target)
    return getattr(owner, name)


def resolve(target: str) -> list[tuple[Any, str]]:
    """Finds the module or class that holds a target, and the target's name or names in it."""
    module, _, path = target.partition(":")
    *classes, last = path.split(".")
    try:
        owner = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # the module is there, and lacks something that it imports
        raise MissingNameError(target) from None
    for name in classes:
        if not hasattr(owner, name):
            raise MissingNameError(target)
        owner = getattr(owner, name)
    if last.isidentifier():
        names = [last] if hasattr(owner, last) else []
    else:
        names = [name for name in dir(owner) if re.fullmatch(last, name)]
    if not names:
        raise MissingNameError(target)
    return [(owner, name) for name in names]


def _stored(owner: Any, name: str) -> Any:
    """Returns an attribute as a class holds it, so that a classmethod is not yet bound."""
    return inspect.getattr_static(owner, name) if isinstance(owner, type) else getattr(owner, name)
