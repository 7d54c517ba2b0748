"""Which of the checkpoints on disk are a run's own, and whether each is complete.

A run stamps a checkpoint with its number and a fingerprint of every file of tensors. The Trainer writes
trainer_state.json after that, so a checkpoint is complete if that can be read and the fingerprints still hold.
"""

import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ckptlaunch.common.own_files import read_json
from ckptlaunch.common.writing import write_report

_STAMP = ".ckptlaunch.json"
_STATE = "trainer_state.json"
_TENSOR_FILES = re.compile(r"(?!training_args).*\.(safetensors|bin|pt|pth|distcp|metadata)")
_BYTES_FINGERPRINTED = 2**16  # at the end, where torch's format lists a checksum of each tensor
_WEIGHTS = re.compile(r"(adapter_|pytorch_)?model.*|global_step\d+")
_OPTIMIZER = re.compile(r"optimizer.*|global_step\d+")


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def stamp(checkpoint: Path, run: int) -> None:
    files = {str(path.relative_to(checkpoint)): _fingerprint(path) for path in _tensor_files(checkpoint)}
    write_report(checkpoint / _STAMP, {"run": run, "files": files})


def own_checkpoints(last_noted: Mapping[str, Any], output_dir: Path, older_are_removed: bool) -> list[Path]:
    """Those of the run whose entry in checkpoints.json is given, the newest first. It may be out of date."""
    noted = Path(last_noted["path"])
    present = sorted(
        {*_checkpoints_in(noted.parent), *_checkpoints_in(output_dir)}, key=step_of, reverse=True
    )
    if "run" not in last_noted:  # release 0.1.0 stamped none
        return [*(path for path in present if _follows(path, noted, older_are_removed)), noted]
    own = [path for path in present if _stamp_in(path).get("run") == last_noted["run"]]
    if not _stamp_in(noted):
        own.append(noted)
    return sorted(own, key=step_of, reverse=True)


def damage(checkpoint: Path, ranks: int) -> str | None:
    """Says what keeps a checkpoint of so many ranks from being complete, if anything does."""
    if not checkpoint.is_dir():
        return "it is gone, or is not on this node"
    if _state_in(checkpoint).get("global_step") != step_of(checkpoint):
        return f"{_STATE} is missing or cut short"
    try:
        if files := _stamp_in(checkpoint).get("files"):
            return next(_changes(checkpoint, files), None)
        return next(_gaps(checkpoint, ranks), None)
    except OSError as error:
        return f"it cannot be read ({error.strerror})"


def _checkpoints_in(folder: Path) -> list[Path]:
    return [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-[0-9]+", path.name)]


def _mapping_in(path: Path) -> dict[str, Any]:
    value = read_json(path)
    return value if isinstance(value, dict) else {}


def _stamp_in(checkpoint: Path) -> dict[str, Any]:
    return _mapping_in(checkpoint / _STAMP)


def _state_in(checkpoint: Path) -> dict[str, Any]:
    return _mapping_in(checkpoint / _STATE)


def _tensor_files(checkpoint: Path) -> list[Path]:
    return sorted(
        path for path in checkpoint.rglob("*") if _TENSOR_FILES.fullmatch(path.name) and path.is_file()
    )


def _fingerprint(path: Path) -> list[int]:
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(max(size - _BYTES_FINGERPRINTED, 0))
        return [size, zlib.crc32(file.read())]


def _changes(checkpoint: Path, fingerprints: Mapping[str, list[int]]) -> Iterator[str]:
    for name, fingerprint in fingerprints.items():
        if not (checkpoint / name).is_file():
            yield f"{name} is missing"
        elif _fingerprint(checkpoint / name) != fingerprint:
            yield f"{name} is not as it was saved"


def _gaps(checkpoint: Path, ranks: int) -> Iterator[str]:
    """What can be seen to be lacking in a checkpoint that has no stamp."""
    names = [path.name for path in checkpoint.iterdir()]
    if not any(map(_WEIGHTS.fullmatch, names)):
        yield "its weights are missing"
    if not any(map(_OPTIMIZER.fullmatch, names)):
        yield "its optimizer is missing"
    if sum(name.startswith("rng_state") for name in names) < ranks:  # the last file that each rank writes
        yield "not every rank has written its part"
    for path in _tensor_files(checkpoint):
        if _is_cut_short(path):
            yield f"{path.name} is cut short"


def _is_cut_short(path: Path) -> bool:
    if path.suffix == ".safetensors":
        try:
            with safe_open(path, "pt"):
                return False
        except SafetensorError:
            return True
    with path.open("rb") as file:
        may_be_torchs = path.suffix != ".distcp" and file.read(2) in (b"PK", b"")
    return may_be_torchs and not zipfile.is_zipfile(path)


def _follows(checkpoint: Path, noted: Path, older_are_removed: bool) -> bool:
    """Whether a checkpoint is the one that a run saved next, and was killed before it could note."""
    state = _state_in(checkpoint)
    if checkpoint.parent != noted.parent or not state:
        return False
    steps_in_an_epoch = -(-state.get("max_steps", 0) // (state.get("num_train_epochs") or 1))
    if not 0 < step_of(checkpoint) - step_of(noted) <= max(state.get("save_steps", 0), steps_in_an_epoch):
        return False
    if not (noted / _STATE).is_file():
        return older_are_removed  # the Trainer removes the oldest first, so no older run's is left
    earlier = _state_in(noted).get("log_history", [])
    is_later = (checkpoint / _STATE).stat().st_mtime > (noted / _STATE).stat().st_mtime
    return is_later and state.get("log_history", [])[: len(earlier)] == earlier
