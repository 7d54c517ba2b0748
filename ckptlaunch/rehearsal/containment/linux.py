"""The system calls that containment needs and Python 3.11 lacks. Each raises OSError when it fails."""

import ctypes
import os
import struct
from pathlib import Path

CLONE_NEWNS = 0x20000
CLONE_NEWUSER = 0x10000000
SHARED_MEMORY = Path("/dev/shm")  # where every lock of `multiprocessing` is made

_MS_BIND = 0x1000
_MS_REC = 0x4000
_MS_PRIVATE = 0x40000
_SYS_MOUNT_SETATTR = 442  # calls as new as this have one number on every architecture
_AT_FDCWD = -100
_AT_RECURSIVE = 0x8000
_MOUNT_ATTR_RDONLY = 1
_CAPABILITY_VERSION_3 = 0x20080522
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38

Argument = int | bytes | str | Path | None


def call(function: str, *arguments: Argument) -> int:
    """Calls a function of the C library."""
    library = ctypes.CDLL(None, use_errno=True)
    result: int = getattr(library, function)(*map(_for_c, arguments))
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def _for_c(argument: Argument) -> ctypes.c_long | bytes | None:
    if isinstance(argument, int):
        return ctypes.c_long(argument)
    return None if argument is None else os.fsencode(argument)


def mount(kind: str, target: Path, options: str) -> None:
    call("mount", kind, target, kind, 0, options)


def bind(source: Path, target: Path, *, with_submounts: bool) -> None:
    """Shows `source` at `target` too. It stays read-only if it is."""
    call("mount", source, target, None, _MS_BIND | _MS_REC if with_submounts else _MS_BIND, None)


def freeze_all_mounts() -> None:
    """Makes every mount of this namespace read-only, and lets no later one in from outside."""
    _change_mount(Path("/"), _AT_RECURSIVE, add=_MOUNT_ATTR_RDONLY, propagation=_MS_PRIVATE)


def make_writable(mount_point: Path) -> None:
    _change_mount(mount_point, 0, remove=_MOUNT_ATTR_RDONLY)


def _change_mount(point: Path, flags: int, *, add: int = 0, remove: int = 0, propagation: int = 0) -> None:
    user_namespace = 0
    change = struct.pack("=QQQQ", add, remove, propagation, user_namespace)
    call("syscall", _SYS_MOUNT_SETATTR, _AT_FDCWD, point, flags, change, len(change))


def drop_capabilities() -> None:
    this_process = 0
    none_of_any_kind = bytes(24)
    call("capset", struct.pack("=Ii", _CAPABILITY_VERSION_3, this_process), none_of_any_kind)


def gain_no_privileges() -> None:
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def adopt_orphans() -> None:
    """Makes this process the parent of any descendant whose own parent ends, so that it can still be found."""
    call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
