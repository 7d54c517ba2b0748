"""The folder that takes all that a rehearsal writes, and is then removed."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ckptlaunch.common.errors import InputError


class Scratch:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.request = path / "request.json"  # to the child
        self.progress = path / "progress"  # from it, a line for each stage
        self.result = path / "result.json"
        self.layers = path / "layers"
        self.written = self.layers / "written"  # has the same shape as the real tree
        self.hub_cache = path / "hub"  # used only where there is no namespace

    def twin(self, path: Path) -> Path:
        """Where the changes to an absolute path go."""
        return self.written.joinpath(*path.parts[1:])


@contextlib.contextmanager
def new_scratch() -> Iterator[Scratch]:
    try:
        path = Path(tempfile.mkdtemp(prefix="ckptlaunch-rehearsal-")).resolve()
    except OSError as error:
        raise InputError(f"Cannot make a temporary folder: {error.strerror}. Set TMPDIR.") from None
    try:
        # It may have inherited a project's group, which a user namespace could not write to.
        with contextlib.suppress(OSError):
            os.chown(path, -1, os.getegid())
        yield Scratch(path)
    finally:
        _remove(path)


def _remove(path: Path) -> None:
    """Removes a tree in which some folders forbid that. A link's target is never touched."""
    for parent, folders, _ in os.walk(path):
        for folder in (Path(parent, name) for name in folders):
            with contextlib.suppress(OSError):
                if not folder.is_symlink():
                    folder.chmod(0o700)
    shutil.rmtree(path, ignore_errors=True)
