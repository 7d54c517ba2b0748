"""Send the files that a script writes to a scratch folder, where it can still read them back.

This works on Python's own file functions. It is a courtesy to a training script, and not a sandbox.
"""

import contextlib
import errno
import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ckptlaunch.common import patching

_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "XDG_CACHE_HOME")
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT


class Overlay:
    """Gives each path a twin in the scratch folder. Writes go to the twin, and reads too once it exists."""

    def __init__(self, scratch: Path) -> None:
        self._shadow = scratch / "written"
        caches = (Path(os.environ[name]).expanduser() for name in _CACHE_VARIABLES if os.environ.get(name))
        self._open_to_writes = (scratch, Path("/dev"), Path("/proc"), *(path.resolve() for path in caches))
        self._start = Path.cwd()
        self._removed: set[Path] = set()  # the twins of the paths that the script has removed
        self._bypassed = False

    @contextlib.contextmanager
    def _directly(self) -> Iterator[None]:
        """Lets file functions reach the real paths, inside the block."""
        before = self._bypassed
        self._bypassed = True
        try:
            yield
        finally:
            self._bypassed = before

    def _twin(self, path: Any) -> Path | None:
        """Finds where a path's changes go. It is None for a descriptor, and for a cache, which later runs can use."""
        if self._bypassed or not isinstance(path, str | bytes | os.PathLike):
            return None
        whole = Path(os.path.abspath(os.fsdecode(path)))  # noqa: PTH100  resolve() would come back here
        if any(whole.is_relative_to(root) for root in self._open_to_writes):
            return None
        if self._is_in_a_cache(whole):
            return None
        return self._shadow.joinpath(*whole.parts[1:])

    def _is_in_a_cache(self, path: Path) -> bool:
        """Judges by the names in a path, leaving out those that it shares with the working directory."""
        names = path.relative_to(os.path.commonpath([path, self._start])).parts
        if not names:
            return False
        *folders, last = (name.lower() for name in names)
        return any("cache" in folder for folder in folders) or last.endswith("cache")

    def for_reading(self, path: Any) -> Any:
        """Returns the twin of a path that the script has written or removed, and any other path as it is."""
        if (twin := self._twin(path)) is None:
            return path
        with self._directly():
            # A folder that is in both places is listed from the real one.
            written = os.path.lexists(twin) and not (twin.is_dir() and os.path.isdir(path))  # noqa: PTH112
        removed = self._removed and not self._removed.isdisjoint((twin, *twin.parents))
        return str(twin) if written or removed else path

    def for_writing(self, path: Any, keep: bool = False) -> Any:
        """Returns the twin, ready to be written. With `keep` it starts as a copy, to be added to or edited."""
        if (twin := self._twin(path)) is None:
            return path
        source = Path(os.fsdecode(self.for_reading(path)))
        has_parent = Path(os.fsdecode(path)).absolute().parent.is_dir()
        with self._directly():
            if has_parent:
                twin.parent.mkdir(parents=True, exist_ok=True)
            if keep and source != twin and source.is_file():
                shutil.copyfile(source, twin)
        return str(twin)

    def install(self) -> None:
        reading = partial(self.redirected, where=self.for_reading)
        editing = partial(self.redirected, where=self._for_editing)
        patching.decorate(
            "builtins:open", "io:open", by=lambda open: self._opening(open, "file", "mode", "r")
        )
        patching.decorate("os:open", by=lambda open: self._opening(open, "path", "flags", 0))
        patching.decorate("os:stat", "os:lstat", "os:listdir", "os:scandir", by=reading)
        patching.decorate("os:access", "os:readlink", "os:chdir", by=reading)
        patching.decorate("os:chmod", "os:utime", "os:truncate", by=editing)
        # It reads extended attributes, which not every system has.
        patching.replace("shutil:copystat", by=lambda *_, **__: None)
        patching.decorate("os:remove", "os:unlink", "os:rmdir", "shutil:rmtree", by=self._removing)
        patching.decorate("os:rename", "os:replace", "os:link", "os:symlink", by=self._moving)
        patching.decorate("os:mkdir", by=partial(self.redirected, where=self._for_making))
        # tempfile holds its own reference to `unlink`, so its files are made in the scratch folder outright.
        patching.decorate("tempfile:_mkstemp_inner", by=editing)

    def redirected(self, function: Any, where: Callable[[Any], Any]) -> Callable[..., Any]:
        """Wraps a function so that the path in its first argument goes through `where`."""

        def call(*args: Any, **kwargs: Any) -> Any:
            if args and kwargs.get("dir_fd") is None:
                args = (where(args[0]), *args[1:])
            return function(*args, **kwargs)

        for supported in (os.supports_follow_symlinks, os.supports_dir_fd, os.supports_fd):
            if function in supported:
                supported.add(call)
        return call

    def _for_editing(self, path: Any) -> Any:
        twin = self.for_writing(path, keep=True)
        if twin is not path and Path(os.fsdecode(path)).is_dir():
            Path(twin).mkdir(exist_ok=True)
        return twin

    def _for_making(self, path: Any) -> Any:
        if self._twin(path) is not None and os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
        return self.for_writing(path)

    def _opening(self, function: Any, path_name: str, mode_name: str, default: Any) -> Any:
        """Wraps `open` or `os.open`, given the names of its first two parameters and the default of the second."""

        def call(*args: Any, **kwargs: Any) -> Any:
            path = args[0] if args else kwargs.pop(path_name)
            mode = args[1] if len(args) > 1 else kwargs.get(mode_name, default)
            if isinstance(mode, int):
                writes = bool(mode & _WRITES)
                keep = not mode & os.O_TRUNC
            else:
                writes = not set(mode).isdisjoint("wax+")
                keep = "w" not in mode
            if kwargs.get("dir_fd") is None and kwargs.get("opener") is None:  # an opener calls os.open
                path = self.for_writing(path, keep) if writes else self.for_reading(path)
            return function(path, *args[1:], **kwargs)

        return call

    def _removing(self, function: Any) -> Callable[..., Any]:
        """Wraps a function that removes a path, so that only the twin goes and the real one is hidden."""

        def call(path: Any, *args: Any, **kwargs: Any) -> Any:
            twin = None if kwargs.get("dir_fd") is not None else self._twin(path)
            if twin is None:
                return function(path, *args, **kwargs)
            existed = os.path.lexists(path)
            self._removed.add(twin)
            with self._directly():
                if existed and not os.path.lexists(twin):
                    return None
                return function(twin, *args, **kwargs)  # which fails as it should, if neither exists

        return call

    def _moving(self, function: Any) -> Callable[..., Any]:
        """Wraps a function that renames or links, so that it works between twins."""

        def call(source: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
            if function.__name__ != "symlink":
                twin = self._twin(source)
                source = self._for_editing(source)
                if twin is not None and function.__name__ != "link":
                    self._removed.add(twin)
            return function(source, self.for_writing(target), *args, **kwargs)

        return call
