"""Send Python's own file functions through a `FileView`, on machines that allow no namespace.

Native code and other programs do not come this way. Landlock refuses their writes, where there is Landlock.
"""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ckptlaunch.common import patching
from ckptlaunch.rehearsal.containment.file_view import FileView, failure, is_a_path

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_PATH_PARAMETERS = ("path", "file", "dir", "src")

Where = Callable[..., Any]  # from a path and the rest of a call's arguments, to the path to use


def redirect_file_functions(view: FileView) -> None:
    def through(where: Where) -> Callable[[Any], Any]:
        return partial(_with_path_from, where)

    def reading(path: Any, *_: Any, follow_symlinks: bool = True, **__: Any) -> Any:
        return view.for_reading(path, follow_symlinks)

    def reading_a_link(path: Any, *_: Any, **__: Any) -> Any:
        return view.for_reading(path, follow=False)

    def editing(path: Any, *_: Any, follow_symlinks: bool = True, **__: Any) -> Any:
        return view.for_writing(path, keep=True, follow=follow_symlinks)

    def making(path: Any, *_: Any, **__: Any) -> Any:
        if os.path.lexists(path):
            raise failure(errno.EEXIST, path)
        return view.for_writing(path, follow=False)

    def opening(path: Any, mode: str = "r", *_: Any, opener: Any = None, **__: Any) -> Any:
        if opener is not None:  # which calls os.open
            return path
        if set(mode).isdisjoint("wax+"):
            return view.for_reading(path)
        return view.for_writing(path, keep="w" not in mode)

    def opening_with_flags(path: Any, flags: int, *_: Any, **__: Any) -> Any:
        if not flags & _WRITES:
            return view.for_reading(path)
        starts_afresh = flags & os.O_CREAT and flags & os.O_TRUNC
        return view.for_writing(path, keep=not starts_afresh)

    patching.decorate("builtins:open", "io:open", by=through(opening))
    # These have bound `open` under a name of their own, and may be imported already.
    patching.decorate("tarfile:bltn_open", "bz2:_builtin_open", by=through(opening))
    patching.decorate("os:open", by=through(opening_with_flags))
    patching.decorate("os:stat", "os:statvfs", "os:access", "os:chdir", by=through(reading))
    patching.decorate("os:lstat", "os:readlink", by=through(reading_a_link))
    patching.decorate("os:chmod", "os:chown", "os:utime", "os:truncate", by=through(editing))
    patching.decorate("os:mkdir", "os:mkfifo", by=through(making))
    # tempfile holds its own reference to `unlink`, so its files are made in the twin folder outright.
    patching.decorate("tempfile:_mkstemp_inner", by=through(editing))
    patching.replace("shutil:copystat", by=lambda *_, **__: None)  # it reads attributes by the real path
    _redirect_links(view, making)
    _redirect_listing(view)
    _redirect_removal(view)


def _with_path_from(where: Where, function: Any) -> Callable[..., Any]:
    """Wraps a function so that the path in its first argument goes through `where`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if not args:
            args = tuple(kwargs.pop(name) for name in _PATH_PARAMETERS if name in kwargs)
        if args and kwargs.get("dir_fd") is None:
            args = (where(*args, **kwargs), *args[1:])
        return function(*args, **kwargs)

    for supported in (os.supports_follow_symlinks, os.supports_dir_fd, os.supports_fd):
        if function in supported:
            supported.add(call)
    return call


def _redirect_links(view: FileView, making: Where) -> None:
    @patching.around("os:symlink")
    def symlink(original: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        original(src, making(dst), *args, **kwargs)

    @patching.around("os:link")
    def link(original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        original(view.for_writing(src, keep=True), making(dst), **kwargs)

    @patching.around("os:rename", "os:replace")
    def rename(original: Any, src: Any, dst: Any, **descriptors: Any) -> None:
        if descriptors:
            original(src, dst, **descriptors)
            return
        source = view.own_place(src)
        if source is None or view.own_place(dst) is None:
            raise failure(errno.EXDEV, src)  # renames.py then copies it
        original(source, view.for_writing(dst, follow=False))
        view.hide(src)


def _redirect_removal(view: FileView) -> None:
    def remove(original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("dir_fd") is not None:
            original(path, *args, **kwargs)
            return
        existed = os.path.lexists(path)
        if left := view.hide(path):
            original(left, *args, **kwargs)
        elif not existed:
            original(view.for_reading(path, follow=False), *args, **kwargs)  # which fails as it should

    patching.around("os:remove", "os:unlink", "shutil:rmtree")(remove)

    @patching.around("os:rmdir")
    def remove_folder(original: Any, path: Any, *, dir_fd: int | None = None) -> None:
        if dir_fd is None and view.names_in(path):
            raise failure(errno.ENOTEMPTY, path)
        remove(original, path, dir_fd=dir_fd)


def _redirect_listing(view: FileView) -> None:
    @patching.around("os:listdir")
    def listdir(original: Any, path: Any = ".") -> Any:
        if not is_a_path(path) or isinstance(path, bytes):
            return original(view.for_reading(path))
        return view.names_in(path)

    @patching.around("os:scandir")
    def scandir(original: Any, path: Any = ".") -> Any:
        if not is_a_path(path) or isinstance(path, bytes):
            return original(view.for_reading(path))
        return _Entries(_Entry(path, name) for name in view.names_in(path))


class _Entry:
    """Stands for an `os.DirEntry`, which Python cannot make."""

    def __init__(self, folder: Any, name: str) -> None:
        self.name = name
        self.path = os.path.join(folder, name)  # noqa: PTH118  a Path would drop the caller's "./"

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return Path(self).stat(follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_symlink(self) -> bool:
        return Path(self).is_symlink()

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return Path(self).is_dir() and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return Path(self).is_file() and (follow_symlinks or not self.is_symlink())


class _Entries(contextlib.AbstractContextManager["_Entries"], Iterator[_Entry]):
    """Stands for what `os.scandir` returns."""

    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = entries

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
