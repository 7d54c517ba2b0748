"""Submit a plan's job.sbatch."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ckptlaunch.common.errors import InputError


def sbatch_command(folder: Path, words: Sequence[str]) -> list[str]:
    """The command that submits a folder. `words` is any options for `ckptlaunch run`, then the script's own."""
    return ["sbatch", str(folder / "job.sbatch"), *words]


def submit(command: Sequence[str], variables: dict[str, str]) -> str:
    """Submits a job and returns its id.

    `variables` reach the job through sbatch's environment, so secrets touch no file.
    """
    # The job finds this installation even if its virtual environment was never activated.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    try:
        done = subprocess.run(
            [command[0], "--parsable", *command[1:]],
            env={**os.environ, "PATH": path, **variables},
            capture_output=True,
            text=True,
        )
    except FileNotFoundError:
        raise InputError(
            f"sbatch is not on PATH. Run this on the cluster's login node, or submit {command[1]} there."
        ) from None
    if done.returncode or not done.stdout.strip():
        raise InputError(f"sbatch refused the job. Change it with --slurm-option.\n{done.stderr.strip()}")
    job_id, _, _cluster = done.stdout.split()[-1].partition(";")
    return job_id
