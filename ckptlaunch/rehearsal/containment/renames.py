"""Let a script rename what containment cannot: a folder of the real tree, or a file from one overlay to another."""

import errno
import os
import shutil
import stat
from pathlib import Path
from typing import Any

from ckptlaunch.common import patching


def rename_by_copying() -> None:
    @patching.around("os:rename", "os:replace")
    def rename(original: Any, src: Any, dst: Any, **descriptors: Any) -> None:
        try:
            original(src, dst, **descriptors)
        except OSError as error:
            if error.errno != errno.EXDEV or descriptors:
                raise
            _copy_and_remove(Path(os.fsdecode(src)), Path(os.fsdecode(dst)))


def _copy_and_remove(source: Path, target: Path) -> None:
    if stat.S_ISDIR(source.lstat().st_mode):
        if target.exists():
            target.rmdir()  # which fails unless it is an empty folder, as a rename does
        shutil.copytree(source, target, symlinks=True)
        shutil.rmtree(source)
    elif source.absolute() != target.absolute():
        target.unlink(missing_ok=True)
        shutil.copy2(source, target, follow_symlinks=False)
        source.unlink()
