"""The levels of containment, and how a process enters the strongest that its machine allows."""

import os
import sys
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from ckptlaunch.rehearsal.containment.downloads import use_a_twin_of_the_hub_cache
from ckptlaunch.rehearsal.containment.file_view import FileView
from ckptlaunch.rehearsal.containment.landlock import confine_writes_to
from ckptlaunch.rehearsal.containment.namespace import enter_namespace
from ckptlaunch.rehearsal.containment.redirection import redirect_file_functions
from ckptlaunch.rehearsal.containment.renames import rename_by_copying
from ckptlaunch.rehearsal.containment.scratch import Scratch


class Containment(StrEnum):
    NAMESPACE = "namespace"
    LANDLOCK = "landlock"
    NONE = "none"

    @property
    def announcement(self) -> str:
        return _ANNOUNCEMENTS[self]


_ANNOUNCEMENTS = {
    Containment.NAMESPACE: "the script runs in a mount namespace, and its changes to files are thrown away",
    Containment.LANDLOCK: (
        "the script runs under Landlock: what it writes through Python is thrown away, and other writes "
        "are refused"
    ),
    Containment.NONE: (
        "this machine allows neither namespaces nor Landlock. What the script writes through Python is "
        "thrown away, but files are unprotected from native code and from the programs that it starts"
    ),
}


class Contained(NamedTuple):
    level: Containment
    view: FileView | None  # through which Python's file functions now go, if there is no namespace


def contain(scratch: Scratch, script_words: Sequence[str], most_memory: int) -> Contained:
    """Contains this process, and all that it starts, for good. It must still have only one thread."""
    is_linux = sys.platform == "linux"
    if is_linux and enter_namespace(scratch, script_words, most_memory):
        rename_by_copying()
        return Contained(Containment.NAMESPACE, view=None)
    has_landlock = is_linux and confine_writes_to(scratch.path)
    _move_working_files_to(scratch)
    view = FileView(scratch)
    redirect_file_functions(view)
    rename_by_copying()
    return Contained(Containment.LANDLOCK if has_landlock else Containment.NONE, view)


def _move_working_files_to(scratch: Scratch) -> None:
    """These are written or read by native code or by `import`, which no redirection reaches."""
    use_a_twin_of_the_hub_cache(scratch)
    for variable in ("TMPDIR", "HF_MODULES_CACHE", "HF_XET_CACHE", "TRITON_CACHE_DIR"):
        folder = scratch.path / variable.lower()
        folder.mkdir()
        os.environ[variable] = str(folder)
