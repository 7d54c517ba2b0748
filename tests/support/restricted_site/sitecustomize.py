"""With this folder on PYTHONPATH, a Python process and all that it starts run on a machine that allows less.

- FORBID lists `namespaces` or `landlock`. A seccomp filter then refuses them, as a container's does.
- MOUNTS maps folders to the file systems to mount on them, out of sight of other processes. It needs root.
- BECOME_USER makes root an ordinary user, who can still reach Python and the paths in REACHABLE.
"""

import ctypes
import errno
import json
import os
import platform
import struct
import sys
from pathlib import Path

libc = ctypes.CDLL(None, use_errno=True)

CALLS = {"namespaces": {"x86_64": 272, "aarch64": 97}[platform.machine()], "landlock": 444}
LOAD_CALL_NUMBER, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
FAIL_WITH, ALLOW = 0x50000, 0x7FFF0000
PR_SET_DUMPABLE, PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS = 4, 22, 38
SECCOMP_FILTER = 2
CLONE_NEWNS = 0x20000
MS_BIND, MS_REC, MS_PRIVATE = 0x1000, 0x4000, 0x40000


def checked(result):
    assert result == 0, os.strerror(ctypes.get_errno())


def prctl(option, first, second=0):
    checked(libc.prctl(option, *map(ctypes.c_ulong, (first, second, 0, 0))))


def mount(source, target, kind, flags=0, options=""):
    checked(libc.mount(*map(os.fsencode, (source, target, kind)), ctypes.c_ulong(flags), options.encode()))


def forbid(call):
    steps = [
        (LOAD_CALL_NUMBER, 0, 0, 0),
        (JUMP_IF_EQUAL, 0, 1, call),
        (RETURN, 0, 0, FAIL_WITH | errno.EPERM),
        (RETURN, 0, 0, ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    prctl(PR_SET_SECCOMP, SECCOMP_FILTER, ctypes.addressof(program))


def own_mounts():
    checked(libc.unshare(CLONE_NEWNS))
    mount("", "/", "", MS_REC | MS_PRIVATE)


def open_a_way_to(paths):
    """Covers each closed folder above these paths with an open one that holds only them."""
    descriptors = {path: os.open(path, os.O_PATH) for path in paths}
    closed = {folder for path in paths for folder in path.parents if not folder.stat().st_mode & 0o001}
    for folder in sorted(closed):
        if folder.exists():
            mount("tmpfs", folder, "tmpfs", options="mode=755")
    for path in sorted(paths):
        if not path.exists():
            path.mkdir(parents=True)
            mount(f"/proc/self/fd/{descriptors[path]}", path, "", MS_BIND | MS_REC)
    os.chdir(Path.cwd())


if mounts := json.loads(os.environ.pop("MOUNTS", "{}")):
    own_mounts()
    for folder, (kind, options) in mounts.items():
        mount(kind, folder, kind, options=options)

if user := int(os.environ.pop("BECOME_USER", 0)):
    own_mounts()
    reachable = [sys.base_prefix, sys.prefix, *os.environ["REACHABLE"].split(os.pathsep)]
    open_a_way_to([Path(path).resolve() for path in reachable])
    os.setgroups([user + 1])
    os.setgid(user)
    os.setuid(user)
    prctl(PR_SET_DUMPABLE, 1)  # as any process that the user starts is

for name in os.environ.pop("FORBID", "").split():
    forbid(CALLS[name])
