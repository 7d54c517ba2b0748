"""Tell the files that a run leaves from a user's files of the same names, which are never replaced or deleted."""

import contextlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ckptlaunch.common.writing import write_report

_LARGEST_FILE = 2**26
_LONGEST_COMMAND = 2**22
_IN_EVERY_COMMAND = b" -m ckptlaunch.runtime "
_RECORD_KEYS = {
    "format",
    "exit_code",
    "outcome",
    "diagnosis",
    "peak_allocated_bytes",
    "tokens_per_second_per_gpu",
    "longest_sequence",
    "predicted",
    "retries",
    "ranks",
    "job",
}


def read_json(path: Path) -> Any:
    """A file's value, or None if it is missing or cut short."""
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError, RecursionError):
        return None


def write_json(path: Path, value: Any) -> bool:
    """Writes a file, and returns whether it could. Bookkeeping on a full disk must not hide the run's own error."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_report(path, value)
        return True
    return False


class OwnFile:
    """A JSON file that is ckptlaunch's only while it has the exact form that ckptlaunch gives it."""

    def __init__(self, path: Path, has_our_form: Callable[[Any], bool]) -> None:
        self.path = path
        self._has_our_form = has_our_form

    def read(self) -> Any:
        """The value, or None if there is no file of ours."""
        if not _is_plain_file(self.path) or self.path.stat().st_size > _LARGEST_FILE:
            return None
        value = read_json(self.path)
        return value if self._has_our_form(value) else None

    def is_the_users(self) -> bool:
        return os.path.lexists(self.path) and self.read() is None

    def write(self, value: Any) -> bool:
        """Returns whether it could. The script may have put a file of its own there since the run began."""
        return not self.is_the_users() and write_json(self.path, value)

    def remove(self) -> None:
        if self.read() is not None:
            self.path.unlink(missing_ok=True)


def is_the_users_log(path: Path) -> bool:
    """Ours begins with the command that it launched, or is still empty."""
    if not _is_plain_file(path):
        return os.path.lexists(path)
    with path.open("rb") as log:
        beginning = log.read(_LONGEST_COMMAND)
    return bool(beginning) and _IN_EVERY_COMMAND not in beginning


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def is_record(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == _RECORD_KEYS


def is_checkpoint_list(value: Any) -> bool:
    if not (isinstance(value, dict) and value):
        return False
    return all(call.isdigit() and _is_checkpoint(entry) for call, entry in value.items())


def _is_checkpoint(entry: Any) -> bool:
    is_of_release_0_1 = _has_only(entry, path=str, step=int)
    has_the_keys = is_of_release_0_1 or _has_only(entry, path=str, step=int, run=int, job=dict)
    return has_the_keys and Path(entry["path"]).name == f"checkpoint-{entry['step']}"


def is_retry_list(value: Any) -> bool:
    return _is_list_of(value, error=object, before=dict, change=dict)


def is_findings_list(value: Any) -> bool:
    return _is_list_of(value, job=dict, kept=list, findings=dict)


def _is_list_of(value: Any, **types: type) -> bool:
    return isinstance(value, list) and bool(value) and all(_has_only(item, **types) for item in value)


def _has_only(value: Any, **types: type) -> bool:
    has_the_keys = isinstance(value, dict) and value.keys() == types.keys()
    return has_the_keys and all(isinstance(value[key], kind) for key, kind in types.items())
