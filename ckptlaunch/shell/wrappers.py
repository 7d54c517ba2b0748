"""Programs that only start another, such as nohup and srun."""

import re
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from ckptlaunch.libraries.name_lists import name_list

SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm")
SHELLS = ("bash", "sh", "zsh")
ENVIRONMENT_MANAGERS = name_list("uv poetry pipenv pdm pixi conda mamba micromamba")
# What these start is the same job on the same machine.
PLAIN_WRAPPERS = name_list(
    "env exec command nohup setsid time timeout nice ionice stdbuf unbuffer taskset numactl"
)
OTHER_WRAPPERS = name_list("srun mpirun mpiexec sudo docker podman singularity apptainer enroot")
WRAPPERS = (*ENVIRONMENT_MANAGERS, *PLAIN_WRAPPERS, *OTHER_WRAPPERS)
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL | re.ASCII)

_TAKE_A_NAME = name_list("-n --name -J --job-name --with --extra --group")  # which may well be a program's


class Wrapper(NamedTuple):
    program: str
    options: tuple[str, ...]


def program_of(word: str) -> str:
    return PurePosixPath(word).name


def wrapped_from(words: Sequence[str], is_wanted: Callable[[str], bool]) -> int | None:
    """Where the command starts that a wrapper would run, if it is a shell, a wrapper or a wanted program."""
    program = program_of(words[0])
    only_looks_it_up = program == "command" and not {"-v", "-V"}.isdisjoint(words[1:2])
    manages_packages = program in ENVIRONMENT_MANAGERS and "run" not in words[1:2]
    if program not in WRAPPERS or only_looks_it_up or manages_packages:
        return None
    for position, word in enumerate(words[1:], start=1):
        is_a_value = words[position - 1] in _TAKE_A_NAME or word.startswith("-") or ASSIGNMENT.match(word)
        if not is_a_value and (program_of(word) in (*SHELLS, *WRAPPERS) or is_wanted(word)):
            return position
    return None
