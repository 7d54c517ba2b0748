"""Tell a shell script from a training script, without loading the shell's parser."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from ckptlaunch.shell.wrappers import SHELLS, SUFFIXES

_FIRST_BYTES = 4096
_SHELL_HEADING = re.compile(rb"\A(\xef\xbb\xbf)?#![^\n]*\b(ba|z|da|k)?sh\b|^#SBATCH", re.MULTILINE)


def is_shell_file(path: Path) -> bool:
    if path.suffix == ".py" or path.suffix.lower() in SUFFIXES:
        return path.suffix != ".py"
    if not os.path.isfile(path) or not os.access(path, os.R_OK):  # noqa: PTH113  reading would drain a pipe
        return False
    with path.open("rb") as file:
        return _SHELL_HEADING.search(file.read(_FIRST_BYTES)) is not None


def names_a_shell_script(words: Sequence[str]) -> bool:
    """Whether a command line is `train.sh ...`, `bash train.sh ...` or `sbatch train.sh ...`."""
    if words[0] in (*SHELLS, "sbatch"):
        return len(words) > 1
    return "=" not in words[0] and is_shell_file(Path(words[0]))
