"""Write a file whole or not at all, and never with a secret in it."""

import json
import os
from pathlib import Path
from typing import Any

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.secrets import gives_away, hide_within


def write_atomically(path: Path, text: str, executable: bool = False) -> None:
    """For a file that is run or loaded. A mark would be taken for the value there, so a secret is refused."""
    if gives_away(text):
        raise InputError(
            f"{path} would hold a secret, so it was not written. Give secrets with --env NAME=value."
        )
    _replace(path, text, executable)


def write_report(path: Path, value: Any) -> None:
    """For JSON that says what happened. Its secrets are hidden."""
    _replace(path, json.dumps(hide_within(value), indent=2) + "\n", executable=False)


def _replace(path: Path, text: str, executable: bool) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        if executable:
            partial.chmod(partial.stat().st_mode | 0o111)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
