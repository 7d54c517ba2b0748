"""The file tree as a script sees it without a namespace: its own changes, over the real files.

Each path has a twin in the scratch folder. Writes go to the twin, and reads too once it exists. This module calls
`posix`, since the functions of `os` are the ones that lead here.
"""

import errno
import functools
import io
import os
import posix
import shutil
import stat
from typing import Any

from ckptlaunch.rehearsal.containment.scratch import Scratch

_MOST_LINKS = 40  # as in Linux


def _mode(path: str) -> int | None:
    """A path's type and permissions, or None if it does not exist. A link is not followed."""
    try:
        return posix.lstat(path).st_mode
    except OSError:
        return None


_real_mode = functools.cache(_mode)  # the real tree does not change


def _is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(f"{folder}/")


def _is_the_kernels(path: str) -> bool:
    is_device = path.startswith("/dev/") and not _is_within(path, "/dev/shm")
    return is_device or _is_within(path, "/proc")


def is_a_path(value: Any) -> bool:
    """Whether an argument names a file, and is no descriptor or open file."""
    return isinstance(value, str | bytes | os.PathLike) and bool(os.fspath(value))


def failure(number: int, path: Any) -> OSError:
    return OSError(number, os.strerror(number), path)


class FileView:
    def __init__(self, scratch: Scratch) -> None:
        self._scratch = str(scratch.path)
        self._written = str(scratch.written)
        self._hidden: set[str] = set()  # the real paths that the script has removed
        scratch.written.mkdir(parents=True, exist_ok=True)

    def for_reading(self, path: Any, follow: bool = True) -> Any:
        """Where a path's content is. A folder that is in both places is the real one."""
        if not is_a_path(path):
            return path
        place = self._place(self._resolved(path, follow))
        return path if place == os.path.abspath(os.fsdecode(path)) else place

    def for_writing(self, path: Any, *, keep: bool = False, follow: bool = True) -> Any:
        """The twin, ready to be written. With `keep` it starts as a copy, to be added to or edited."""
        if not is_a_path(path):
            return path
        whole = self._resolved(path, follow)
        if self._is_direct(whole):
            return whole
        parent = os.path.dirname(whole)
        if _mode(self._place(parent)) is None:
            raise failure(errno.ENOENT, path)
        self._make_twin_folder(parent)
        twin = self._written + whole
        mode = _mode(whole) if self._is_real(whole) else None
        if mode is not None and stat.S_ISDIR(mode):
            self._make_twin_folder(whole)
        elif mode is not None and stat.S_ISREG(mode) and keep:
            with io.FileIO(whole) as original, io.FileIO(twin, "w") as copy:
                shutil.copyfileobj(original, copy)
        return twin

    def own_place(self, path: Any) -> str | None:
        """Where a path is if the script alone has made it, and None if a real file is in it."""
        whole = self._resolved(path, follow=False)
        place = self._place(whole)
        return None if self._is_real(whole) else place

    def hide(self, path: Any) -> str | None:
        """Hides a real path. Returns what is left for the caller to remove, if anything."""
        whole = self._resolved(path, follow=False)
        if self._is_direct(whole):
            return whole
        self._hidden.add(whole)
        twin = self._written + whole
        return twin if _mode(twin) is not None else None

    def names_in(self, folder: Any) -> list[str]:
        whole = self._resolved(folder, follow=True)
        if not self._is_real(whole):
            return posix.listdir(self._place(whole))
        real = [name for name in posix.listdir(whole) if os.path.join(whole, name) not in self._hidden]
        twin = self._written + whole
        written = posix.listdir(twin) if _mode(twin) is not None else []
        return list(dict.fromkeys([*real, *written]))

    def _is_direct(self, whole: str) -> bool:
        return _is_within(whole, self._scratch) or _is_the_kernels(whole)

    def _is_real(self, whole: str) -> bool:
        return not self._is_direct(whole) and self._place(whole) == whole and _mode(whole) is not None

    def _place(self, whole: str) -> str:
        if self._is_direct(whole):
            return whole
        twin = self._written + whole
        if any(_is_within(whole, hidden) for hidden in self._hidden):
            return twin
        written = _mode(twin)
        if written is None or (stat.S_ISDIR(written) and _real_mode(whole) is not None):
            return whole
        return twin

    def _resolved(self, path: Any, follow: bool) -> str:
        """An absolute path of the view, with no link in it but perhaps the last part."""
        whole = "/"
        parts = self._parts(os.path.join(os.getcwd(), os.fsdecode(path)))
        links = 0
        while parts:
            step = os.path.normpath(os.path.join(whole, parts.pop(0)))
            if _is_the_kernels(step):
                return os.path.join(step, *parts)
            place = self._place(step)
            if not (stat.S_ISLNK(_mode(place) or 0) and (parts or follow)):
                whole = step
                continue
            links += 1
            if links > _MOST_LINKS:
                raise failure(errno.ELOOP, path)
            parts = self._parts(os.path.join(whole, posix.readlink(place))) + parts
            whole = "/"
        return whole

    def _parts(self, absolute: str) -> list[str]:
        """A twin's own name, which a script may have been handed, stands for the path that it is the twin of."""
        return [part for part in absolute.removeprefix(self._written).split("/") if part]

    def _make_twin_folder(self, whole: str) -> None:
        if _mode(self._written + whole) is None:
            self._make_twin_folder(os.path.dirname(whole))
            posix.mkdir(self._written + whole)
