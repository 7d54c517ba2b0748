"""The file of measured runs, one a line, that benchmarks/accuracy.py scores."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.secrets import hide_within
from ckptlaunch.common.writing import write_atomically
from ckptlaunch.selftest.results import Row


def earlier_rows(path: Path) -> list[str]:
    """The lines that the file has already. Raises InputError if rows cannot be added to it."""
    if not os.access(path.resolve().parent, os.W_OK):
        raise InputError(f"Cannot write to the folder of {path}. Make it, or give --rows another file.")
    if not path.exists():
        return []
    if path.is_file():
        lines = [
            line
            for line in path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
            if line.strip()
        ]
        if all(map(_is_row, lines)):
            return lines
    raise InputError(f"{path} holds something other than measured runs. Give --rows another file.")


def add_rows(path: Path, rows: Sequence[Row]) -> None:
    lines = [*earlier_rows(path), *(json.dumps(hide_within(_as_scored(row))) for row in rows)]
    write_atomically(path.resolve(), "".join(f"{line}\n" for line in lines))


def _is_row(line: str) -> bool:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict) and value.keys() >= {"id", "job", "outcome"}


def _as_scored(row: Row) -> dict[str, Any]:
    """The tiny model's figures are mostly the libraries' own buffers and Python's time, so they are graded loose."""
    figures = {key: value for key, value in row._asdict().items() if key != "name" and value is not None}
    return {
        "id": f"{row.job['gpus']}x{row.job['gpu_type']}-{row.name}",
        "grade": "loose" if row.model_config else "tight",
        **figures,
        "source": "ckptlaunch selftest",
    }
