"""Have the kernel refuse changes to files outside one folder.

See https://docs.kernel.org/userspace-api/landlock.html.
"""

import os
import struct
from enum import IntFlag
from pathlib import Path

from ckptlaunch.rehearsal.containment import linux

_SYS_CREATE_RULESET = 444
_SYS_ADD_RULE = 445
_SYS_RESTRICT_SELF = 446
_ASK_FOR_THE_VERSION = 1
_RULE_PATH_BENEATH = 1

_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/tty", "/dev/ptmx", "/dev/pts")


class _Change(IntFlag):
    WRITE_FILE = 1 << 1
    REMOVE_FOLDER = 1 << 4
    REMOVE_FILE = 1 << 5
    MAKE_CHARACTER_DEVICE = 1 << 6
    MAKE_FOLDER = 1 << 7
    MAKE_FILE = 1 << 8
    MAKE_SOCKET = 1 << 9
    MAKE_FIFO = 1 << 10
    MAKE_BLOCK_DEVICE = 1 << 11
    MAKE_SYMLINK = 1 << 12
    MOVE_BETWEEN_FOLDERS = 1 << 13
    TRUNCATE = 1 << 14


_FIRST_VERSION = {_Change.MOVE_BETWEEN_FOLDERS: 2, _Change.TRUNCATE: 3}


def confine_writes_to(folder: Path) -> bool:
    """Confines this process and all that it starts. Returns False, with nothing changed, if there is no Landlock."""
    try:
        version = linux.call("syscall", _SYS_CREATE_RULESET, None, 0, _ASK_FOR_THE_VERSION)
        _confine(folder, sum(change for change in _Change if version >= _FIRST_VERSION.get(change, 1)))
    except OSError:
        return False
    return True


def _confine(folder: Path, changes: int) -> None:
    forbidden = struct.pack("=Q", changes)
    ruleset = linux.call("syscall", _SYS_CREATE_RULESET, forbidden, len(forbidden), 0)
    try:
        _allow(ruleset, folder, changes)
        _allow(ruleset, linux.SHARED_MEMORY, changes)
        for device in _DEVICES:
            _allow(ruleset, Path(device), _Change.WRITE_FILE)
        linux.gain_no_privileges()
        linux.call("syscall", _SYS_RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: Path, changes: int) -> None:
    if not path.exists():
        return
    descriptor = os.open(path, os.O_PATH)
    try:
        rule = struct.pack("=Qi", changes, descriptor)
        linux.call("syscall", _SYS_ADD_RULE, ruleset, _RULE_PATH_BENEATH, rule, 0)
    finally:
        os.close(descriptor)
