"""Write rendered files into a folder, without ever losing the user's edits."""

import time
from collections.abc import Mapping
from itertools import count
from pathlib import Path

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.writing import write_atomically
from ckptlaunch.render.checksums import is_as_written, listed

RUNS = Path("ckptlaunch-runs")


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""


def edited_files(folder: Path, names: Mapping[str, str] | None = None) -> list[str]:
    """Those of `names`, or of the files written there before, that are not as ckptlaunch left them."""
    launch_script = _text(folder / "launch.sh")
    present = (name for name in names or listed(launch_script) if (folder / name).exists())
    return [name for name in present if not is_as_written(name, _text(folder / name), launch_script)]


def write_folder(folder: Path, files: Mapping[str, str], overwrite: bool = False) -> None:
    """Writes the files, and deletes the unedited ones of an earlier plan that this one lacks."""
    try:
        in_the_way = [name for name in edited_files(folder, files) if _text(folder / name) != files[name]]
        if in_the_way and not overwrite:
            raise InputError(
                f"{', '.join(str(folder / name) for name in in_the_way)}: edited, or not written by ckptlaunch, "
                "so nothing was written. Pass --overwrite, or choose another --out."
            )
        written_before = listed(_text(folder / "launch.sh")).keys()
        stale = written_before - files.keys() - set(edited_files(folder))
        folder.mkdir(parents=True, exist_ok=True)
        # launch.sh goes last, as its checksums vouch for the others.
        for name in sorted(files, key=lambda name: name == "launch.sh"):
            write_atomically(folder / name, files[name], executable=name.endswith(".sh"))
        for name in stale:
            (folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from None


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
