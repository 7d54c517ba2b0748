"""Write a file whole or not at all."""

import os
from pathlib import Path


def write_atomically(path: Path, text: str, executable: bool = False) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        if executable:
            partial.chmod(partial.stat().st_mode | 0o111)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
