"""Run the user's script in this process, as Python itself would."""

import runpy
import sys
from collections.abc import Sequence
from pathlib import Path


def run_script(words: Sequence[str]) -> None:
    """Runs a file, or `-m` and a module, as `__main__`. The words that follow are its arguments."""
    if words[0] == "-m":
        sys.argv = list(words[1:])
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = list(words)
        sys.path[0] = str(Path(words[0]).resolve().parent)
        runpy.run_path(words[0], run_name="__main__")
