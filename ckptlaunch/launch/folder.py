"""Write rendered files into a folder, without ever losing the user's own or disturbing a live run."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.run_folder import RunFolder
from ckptlaunch.common.writing import write_atomically
from ckptlaunch.launch.folder_lock import while_idle
from ckptlaunch.render.checksums import is_as_written, listed

RUNS = Path("ckptlaunch-runs")


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""


def edited_files(folder: Path, names: Mapping[str, str] | None = None) -> list[str]:
    """Those of `names`, or of the files written there before, that are not as ckptlaunch left them."""
    launch_script = _text(folder / "launch.sh")

    def is_ours(path: Path) -> bool:
        return not path.is_symlink() and is_as_written(path.name, _text(path), launch_script)

    present = (name for name in names or listed(launch_script) if os.path.lexists(folder / name))
    return [name for name in present if not is_ours(folder / name)]


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from None


def write_folder(folder: Path, files: Mapping[str, str], overwrite: bool = False) -> None:
    """Writes a plan's files, unless a live run depends on those that are there."""
    with writing_to(folder), while_idle(RunFolder(folder)):
        if any(_text(folder / name) != text for name, text in files.items()):
            for job in folder.glob("job-[0-9]*"):  # a requeued SLURM job reads the plan again
                with while_idle(RunFolder(job)):
                    pass
        replace_plan(folder, files, overwrite)


def refuse_edited_files(folder: Path, files: Mapping[str, str]) -> None:
    if in_the_way := [name for name in edited_files(folder, files) if _text(folder / name) != files[name]]:
        raise InputError(
            f"{', '.join(str(folder / name) for name in in_the_way)}: edited, or not written by ckptlaunch, "
            "so nothing was written. Pass --overwrite, or choose another --out."
        )


def refuse_users_files(folder: RunFolder) -> None:
    if in_the_way := folder.users_files():
        raise InputError(
            f"{', '.join(map(str, in_the_way))}: edited, or not written by ckptlaunch, and a run writes under "
            "that name. Nothing was changed. Move it, or choose another --out."
        )


def replace_plan(folder: Path, files: Mapping[str, str], overwrite: bool) -> None:
    """Writes the files, and deletes the unedited ones of an earlier plan that this one lacks."""
    if not overwrite:
        refuse_edited_files(folder, files)
    written_before = listed(_text(folder / "launch.sh")).keys()
    stale = written_before - files.keys() - set(edited_files(folder))
    folder.mkdir(parents=True, exist_ok=True)
    # launch.sh goes last, as its checksums vouch for the others.
    for name in sorted(files, key=lambda name: name == "launch.sh"):
        path = folder / name
        if not (path.is_symlink() and _text(path) == files[name]):
            write_atomically(path, files[name], executable=name.endswith(".sh"))
    for name in stale:
        (folder / name).unlink(missing_ok=True)


def new_run_folder() -> Path:
    """Makes a folder named after the time. Two runs started together get one each."""
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for attempt in count(1):
        folder = RUNS / (stamp if attempt == 1 else f"{stamp}-{attempt}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise InputError(f"Cannot make {folder}: {error.strerror}. Name a folder with --out.") from None
        break
    return folder
