"""The accelerate command of a run, and its environment."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ckptlaunch.job import InputError, Job
from ckptlaunch.render.environment import assumed_variables


def launch_command(job: Job, folder: Path, script_words: Sequence[str], ignore_fit: bool) -> list[str]:
    """The ranks start in `ckptlaunch.runtime`, which applies the plan and then runs the script."""
    beside_python = Path(sys.executable).with_name("accelerate")
    program = (
        [str(beside_python)]
        if beside_python.exists()
        else [sys.executable, "-m", "accelerate.commands.accelerate_cli"]
    )
    command = [*program, "launch", "--config_file", str(folder / "accelerate.yaml")]
    if job.backend == "deepspeed":
        command += ["--deepspeed_config_file", str(folder / "deepspeed.json")]
    if job.nodes > 1:
        command += _rendezvous()
    return [*command, "-m", "ckptlaunch.runtime", str(folder), *["--ignore-fit"] * ignore_fit, *script_words]


def _rendezvous() -> list[str]:
    if not {"NODE_RANK", "MASTER_ADDR"} <= os.environ.keys():
        raise InputError(
            "A job on several nodes is run once on each, with NODE_RANK and MASTER_ADDR set. Set both."
        )
    address, port = os.environ["MASTER_ADDR"], os.environ.get("MASTER_PORT", "29500")
    return [
        "--machine_rank",
        os.environ["NODE_RANK"],
        "--main_process_ip",
        address,
        "--main_process_port",
        port,
    ]


def launch_variables(job: Job) -> dict[str, str]:
    """What is added to this process's environment. Our defaults never replace the user's own."""
    variables = {name: value for name, (value, _) in assumed_variables(job).items() if name not in os.environ}
    variables |= job.env
    visible = variables.get("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
    if job.gpu_type == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    elif job.strategy == "single":  # a process that sees several GPUs turns on nn.DataParallel
        variables["CUDA_VISIBLE_DEVICES"] = visible.partition(",")[0]
    return variables
