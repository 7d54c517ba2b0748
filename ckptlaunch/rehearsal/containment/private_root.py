"""Build a view of the whole file tree in which writes succeed and change nothing real.

Every real mount is first made read-only, which is what makes this safe. The rest only lets writes succeed: a folder
gets an overlay, whose upper layer is its twin in the scratch folder. The kernel allows no overlay on a folder with a
mount somewhere inside, so such a folder is rebuilt entry by entry.
"""

import contextlib
import os
import re
import shutil
import tempfile
from pathlib import Path

from ckptlaunch.rehearsal.containment import linux
from ckptlaunch.rehearsal.containment.likely_paths import LikelyPaths
from ckptlaunch.rehearsal.containment.scratch import Scratch

_ROOT = Path("/")
_KERNEL_FOLDERS = (Path("/proc"), Path("/sys"), Path("/dev"))
# Users and hosts are looked up through sockets in these, and a socket does not work through an overlay.
_NAME_SERVICES = (
    "/var/lib/sss/pipes",
    "/run/nscd",
    "/run/nslcd",
    "/run/systemd/resolve",
    "/run/systemd/userdb",
)
_MOST_ENTRIES_REBUILT = 500
_LARGEST_FILE_COPIED = 2**20
_MOST_BYTES_COPIED = 2**25


def private_root(scratch: Scratch) -> Path:
    return scratch.layers / "root"


def build_private_root(scratch: Scratch, paths: LikelyPaths, most_memory: int) -> None:
    """Runs in a new mount namespace. Raises OSError unless at least the working folder takes writes."""
    builder = _Builder(scratch, paths, _mount_points())
    linux.freeze_all_mounts()
    with contextlib.suppress(OSError):
        linux.make_writable(Path("/proc"))  # a process names its threads there
    linux.bind(scratch.path, scratch.path, with_submounts=False)
    linux.make_writable(scratch.path)
    scratch.layers.mkdir()
    if not _can_hold_upper_layers(scratch.layers):  # as a container's own overlay, or NFS, cannot
        linux.mount("tmpfs", scratch.layers, f"size={most_memory}")
    builder.build()


def _mount_points() -> dict[Path, str]:
    """The kind of file system at each."""
    points = {}
    for line in os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).split("\n")[:-1]:
        place, _, source = line.partition(" - ")
        point = re.sub(r"\\(\d{3})", lambda octal: chr(int(octal[1], 8)), place.split(" ")[4])
        points[Path(point)] = source.split(" ")[0]
    return points


def _overlay(lower: Path, upper: Path, target: Path, layers: Path) -> None:
    folders = {"lowerdir": lower, "upperdir": upper, "workdir": Path(tempfile.mkdtemp(dir=layers))}
    # By descriptor, since a comma or a colon in a name would be read as a separator.
    descriptors = {option: os.open(folder, os.O_PATH) for option, folder in folders.items()}
    options = [f"{option}=/proc/self/fd/{descriptor}" for option, descriptor in descriptors.items()]
    try:
        linux.mount("overlay", target, ",".join([*options, "userxattr", "volatile"]))
    finally:
        for descriptor in descriptors.values():
            os.close(descriptor)


def _can_hold_upper_layers(folder: Path) -> bool:
    lower, upper = (Path(tempfile.mkdtemp(dir=folder)) for _ in range(2))
    try:
        os.setxattr(upper, "user.trial", b"")
        _overlay(lower, upper, lower, folder)
    except OSError:
        return False
    return True


class _Builder:
    def __init__(self, scratch: Scratch, paths: LikelyPaths, mounts: dict[Path, str]) -> None:
        self._scratch = scratch
        self._paths = paths
        self._mounts = mounts
        self._holds_a_mount = {folder for point in mounts for folder in point.parents}
        self._bytes_copied = 0

    def build(self) -> None:
        self._make_twins_ahead()
        private_root(self._scratch).mkdir()
        self._cover(_ROOT)
        if linux.SHARED_MEMORY.is_dir():
            self._cover(linux.SHARED_MEMORY.resolve())
        for folder in map(Path, _NAME_SERVICES):
            with contextlib.suppress(OSError):
                self._show_read_only(folder)
        for path in self._paths.foreign:
            # The first look at a twin changes its folder's ctime, which tar would take for a change.
            os.path.lexists(self._inside(path))
        linux.mount("tmpfs", self._inside(self._scratch.path), "")  # the script must not meet the layers
        if os.statvfs(self._inside(self._paths.working_folder)).f_flag & os.ST_RDONLY:
            raise OSError("The working folder has no overlay.")

    def _inside(self, path: Path) -> Path:
        return private_root(self._scratch).joinpath(*path.parts[1:])

    def _make_twins_ahead(self) -> None:
        """An overlay copies a file and its folders when it is first changed, and cannot if they are another's."""
        self._scratch.written.mkdir()
        for path in (*self._paths.named, *self._paths.foreign):
            with contextlib.suppress(OSError):
                if path.is_dir():
                    self._scratch.twin(path).mkdir(parents=True, exist_ok=True)
                else:
                    self._copy_if_small(path)

    def _cover(self, folder: Path) -> None:
        """Makes a folder appear in the private root, writable if that can be done."""
        twin = self._scratch.twin(folder)
        twin.mkdir(parents=True, exist_ok=True)
        if folder in _KERNEL_FOLDERS:
            self._show_read_only(folder)
        elif folder not in self._holds_a_mount:
            try:
                _overlay(folder, twin, self._inside(folder), self._scratch.layers)
            except OSError:
                self._show_read_only(folder)
        elif (entries := self._entries_to_rebuild(folder)) is not None:
            linux.bind(twin, self._inside(folder), with_submounts=False)
            self._rebuild(entries)
        else:
            self._show_read_only(folder)
            for child in self._known_folders_in(folder):
                with contextlib.suppress(OSError):
                    self._cover(child)

    def _entries_to_rebuild(self, folder: Path) -> list[Path] | None:
        """A folder's entries, unless they are hidden, too many, or mounted on demand."""
        try:
            entries = list(folder.iterdir())
        except OSError:
            return None
        is_crowded = len(entries) > _MOST_ENTRIES_REBUILT and folder != self._paths.working_folder
        return None if is_crowded or self._mounts.get(folder) == "autofs" else entries

    def _known_folders_in(self, folder: Path) -> set[Path]:
        known = (*self._mounts, *self._paths.named)
        return {step for path in known for step in (path, *path.parents) if step.parent == folder != step}

    def _rebuild(self, entries: list[Path]) -> None:
        for entry in entries:
            twin = self._scratch.twin(entry)
            with contextlib.suppress(OSError):  # what we cannot reach, the script could not either
                if entry == self._scratch.path:
                    twin.mkdir(exist_ok=True)
                elif entry.is_symlink():
                    twin.symlink_to(entry.readlink())
                elif entry.is_dir():
                    self._cover(entry)
                elif not (entry.parent in self._paths.named and self._copy_if_small(entry)):
                    twin.touch()
                    self._show_read_only(entry)

    def _copy_if_small(self, file: Path) -> bool:
        size = file.stat().st_size
        is_small = size <= _LARGEST_FILE_COPIED and self._bytes_copied + size <= _MOST_BYTES_COPIED
        if not (is_small and file.is_file() and os.access(file, os.R_OK)):
            return False
        twin = self._scratch.twin(file)
        twin.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(file, twin)
        self._bytes_copied += size
        return True

    def _show_read_only(self, path: Path) -> None:
        linux.bind(path, self._inside(path), with_submounts=True)
