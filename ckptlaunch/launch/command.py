"""The accelerate command of a run, and its environment."""

import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from ckptlaunch.common.secrets import HIDDEN, hide, is_secret
from ckptlaunch.estimate.legacy import offloads_state
from ckptlaunch.job import Job
from ckptlaunch.launch.nodes import Node, is_loopback
from ckptlaunch.render.environment import GLOO_ON_LOOPBACK, assumed_variables

# torch reads either name.
ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def launch_arguments(
    job: Job, folder: Path, node: Node, script_words: Sequence[str], ignore_fit: bool
) -> list[str]:
    """What follows `accelerate launch`. The ranks start in `ckptlaunch.runtime`, which applies the plan."""
    words = ["--config_file", str(folder / "accelerate.yaml")]
    if job.backend == "deepspeed":
        words += ["--deepspeed_config_file", str(folder / "deepspeed.json")]
    if node.total > 1:
        words += ["--machine_rank", str(node.rank)]
        words += ["--main_process_ip", node.address, "--main_process_port", str(node.port)]
    return [*words, "-m", "ckptlaunch.runtime", str(folder), *["--ignore-fit"] * ignore_fit, *script_words]


def agent_command(folder: Path, arguments: Sequence[str]) -> list[str]:
    return [sys.executable, "-m", "ckptlaunch.launch.agent", str(folder), *arguments]


def launch_variables(job: Job, node: Node) -> dict[str, tuple[str, str]]:
    """Name → (value, reason), to add to this process's environment. Our defaults never replace the user's own."""
    own = {**os.environ, **job.env}
    ours = assumed_variables(job) | {"PYTHONUNBUFFERED": ("1", "output shows as it is written")}
    if job.gpu_type == "cpu" or offloads_state(job):
        threads = max(_cores() * job.nodes // job.gpus, 1)
        ours["OMP_NUM_THREADS"] = (
            str(threads),
            "each rank's share of the cores; accelerate would give it one",
        )
        ours["OMP_WAIT_POLICY"] = ("PASSIVE", "spinning threads crawl on a busy machine")
    if job.gpu_type != "cpu":
        ours["CUDA_DEVICE_ORDER"] = (
            "PCI_BUS_ID",
            "CUDA numbers the cards as nvidia-smi does, so those checked are those used",
        )
    if job.gpu_type == "cpu" and is_loopback(node.address):
        ours |= GLOO_ON_LOOPBACK
    if not own.keys().isdisjoint(ALLOCATOR_VARIABLES):
        ours.pop(ALLOCATOR_VARIABLES[0], None)
    variables = {name: setting for name, setting in ours.items() if name not in own}
    variables |= {name: (value, "the job's env") for name, value in job.env.items()}
    if job.gpu_type == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ("", "the ranks run on the CPU")
    elif job.strategy == "single":
        first = own.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        variables["CUDA_VISIBLE_DEVICES"] = (
            first,
            "a process that sees several GPUs turns on nn.DataParallel",
        )
    return variables


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def assignment(name: str, value: str) -> str:
    return f"{name}={shlex.quote(HIDDEN if is_secret(name, value) else value)}"


def command_line(variables: Mapping[str, str], arguments: Sequence[str], secrets: Sequence[str]) -> str:
    """The launch as it would be typed, without its secrets."""
    words = [shlex.quote(hide(word, secrets)) for word in arguments]
    return " ".join([*(assignment(*each) for each in variables.items()), "accelerate", "launch", *words])
