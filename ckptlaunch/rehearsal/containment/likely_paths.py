"""Guess where a script will write, so that the private root can take extra care to accept writes there.

Safety never rests on this guess. Where it misses, a write may be refused, and no file changes.
"""

import contextlib
import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ckptlaunch.rehearsal.containment.downloads import hub_cache

_ABSOLUTE_PATH = re.compile(r"(?<![\w/:.])(?:/[\w.@+-]+){2,}")
_SOURCES = (".py", ".yaml", ".yml", ".json", ".toml")
_CHARACTERS_READ = 2**16
_MOST_NAMED = 200
_ENTRIES_SEARCHED = 1000  # below each folder


class LikelyPaths(NamedTuple):
    working_folder: Path
    named: list[Path]  # that folder, the home folder, and what the command or its files name
    foreign: list[Path]  # writable ones at or below these, which have another owner or group


def likely_paths(script_words: Sequence[str]) -> LikelyPaths:
    given = [word.rpartition("=")[2] for word in script_words]
    in_files = [path for word in given if word.endswith(_SOURCES) for path in _paths_in_file(word)]
    in_variables = [value for value in os.environ.values() if _ABSOLUTE_PATH.fullmatch(value)]
    own = _existing([".", str(hub_cache().parent), *given, *in_files])
    general = _existing(["~", "/tmp", *in_variables])
    return LikelyPaths(
        working_folder=Path.cwd(),
        named=[*own, *general],
        foreign=[] if os.geteuid() == 0 else [path for top in own for path in _foreign_below(top)],
    )


def _paths_in_file(name: str) -> list[str]:
    with contextlib.suppress(OSError):
        if Path(name).is_file():
            with Path(name).open(errors="replace") as file:
                return _ABSOLUTE_PATH.findall(file.read(_CHARACTERS_READ))
    return []


def _existing(names: Sequence[str]) -> list[Path]:
    """For each name, the deepest folder of its path that exists. Looking also wakes an automounter."""
    folders = []
    for name in islice(dict.fromkeys(names), _MOST_NAMED):
        with contextlib.suppress(OSError, RuntimeError, ValueError):
            path = Path(name).expanduser().resolve()
            folders.append(next(folder for folder in (path, *path.parents) if folder.is_dir()))
    return [folder for folder in dict.fromkeys(folders) if folder != folder.parent]


def _foreign_below(top: Path) -> Iterator[Path]:
    """An ordinary user's overlay cannot change these, since it cannot name their owner on a copy."""
    for entry in islice(_breadth_first(top), _ENTRIES_SEARCHED):
        with contextlib.suppress(OSError):
            status = entry.stat(follow_symlinks=False)
            is_own = (status.st_uid, status.st_gid) == (os.geteuid(), os.getegid())
            if not is_own and not entry.is_symlink() and os.access(entry, os.W_OK):
                yield Path(entry)


def _breadth_first(top: Path) -> Iterator[os.DirEntry[str]]:
    folders = deque([str(top)])
    while folders:
        with contextlib.suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in entries:
                yield entry
                if entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
                    folders.append(entry.path)
