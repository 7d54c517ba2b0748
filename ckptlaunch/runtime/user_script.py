"""Run the user's script in this process, as Python itself would."""

import os
import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from ckptlaunch.libraries.script_arguments import LOCAL_RANK_WORD


def run_script(words: Sequence[str]) -> None:
    """Runs a file, or `-m` and a module, as `__main__`. The words that follow are its arguments."""
    words = [word.replace(LOCAL_RANK_WORD, os.environ.get("LOCAL_RANK", "0")) for word in words]
    if words[0] == "-m":
        sys.argv = list(words[1:])
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = list(words)
        sys.path[0] = str(Path(words[0]).resolve().parent)
        runpy.run_path(str(Path(words[0]).absolute()), run_name="__main__")  # `__file__` is absolute


def is_users_code(filename: str) -> bool:
    our_package = str(Path(__file__).parents[1])
    standard_library = sys.base_prefix + os.sep + "lib"
    return "-packages" not in filename and not filename.startswith((our_package, standard_library, "<"))


def place_in_script() -> str:
    """The file and line of the user's own code that is running now."""
    frames = [frame for frame in traceback.extract_stack() if is_users_code(frame.filename)]
    return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "the script's end"
