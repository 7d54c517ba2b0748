"""Enter a user and mount namespace in which every change to a file is thrown away.

A machine can forbid this at any step, and a process cannot leave a user namespace. So a forked builder sets it all
up, and this process joins only once that has worked.
"""

import contextlib
import os
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ckptlaunch.rehearsal.containment import linux
from ckptlaunch.rehearsal.containment.likely_paths import LikelyPaths, likely_paths
from ckptlaunch.rehearsal.containment.private_root import build_private_root, private_root
from ckptlaunch.rehearsal.containment.scratch import Scratch

_DONE = b"."


def enter_namespace(scratch: Scratch, script_words: Sequence[str], most_memory: int) -> bool:
    """Returns False, with this process as it was, if the machine does not allow it."""
    paths = likely_paths(script_words)
    ours, theirs = socket.socketpair()
    builder = os.fork()
    if builder == 0:
        ours.close()
        _build(theirs, scratch, paths, most_memory)
    theirs.close()
    try:
        if not (_is_built(ours, builder) and _join_users(builder)):
            return False
        # From here on a failure must end the rehearsal, as there is no way back.
        _join(builder, "mnt", linux.CLONE_NEWNS)
    finally:
        ours.close()
        os.waitpid(builder, 0)
    os.chroot(private_root(scratch))
    os.chdir(paths.working_folder)
    if os.geteuid() != 0:
        linux.drop_capabilities()  # joining gave all of them, and the script must meet its usual permissions
    return True


def _build(parent: socket.socket, scratch: Scratch, paths: LikelyPaths, most_memory: int) -> NoReturn:
    """The builder's life. If a step fails it ends without a word, which the parent takes as a no."""
    try:
        linux.call("unshare", linux.CLONE_NEWUSER | linux.CLONE_NEWNS)
        parent.send(_DONE)
        if parent.recv(1):
            build_private_root(scratch, paths, most_memory)
            parent.send(_DONE)
            parent.recv(1)  # the namespace lasts only while a process is in it
    finally:
        os._exit(0)


def _is_built(connection: socket.socket, builder: int) -> bool:
    if not connection.recv(1):
        return False
    try:
        _keep_the_same_ids(Path(f"/proc/{builder}"))
    except OSError:
        return False
    connection.send(_DONE)
    return bool(connection.recv(1))


def _keep_the_same_ids(builder: Path) -> None:
    """Maps each user and group to itself. Root may map them all, and anyone else only their own."""
    with contextlib.suppress(FileNotFoundError):
        (builder / "setgroups").write_text("deny")  # the kernel maps no group for an ordinary user otherwise
    for name, own in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
        ranges = (line.split() for line in Path("/proc/self", name).read_text().splitlines())
        try:
            (builder / name).write_text("".join(f"{first} {first} {count}\n" for first, _, count in ranges))
        except PermissionError:
            (builder / name).write_text(f"{own} {own} 1\n")


def _join_users(builder: int) -> bool:
    try:
        _join(builder, "user", linux.CLONE_NEWUSER)
    except OSError:  # as when something has started a thread already
        return False
    return True


def _join(builder: int, name: str, kind: int) -> None:
    with Path(f"/proc/{builder}/ns/{name}").open("rb") as namespace:
        linux.call("setns", namespace.fileno(), kind)
