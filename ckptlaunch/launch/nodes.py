"""This node's place in a run: from flags, or from the variables that SLURM and Kubernetes set."""

import ipaddress
import os
import re
import socket
from typing import Any, NamedTuple

from ckptlaunch.common.errors import InputError, shown
from ckptlaunch.common.ports import DEFAULT_PORT, slurm_port
from ckptlaunch.hardware.detect import is_kubernetes_replica, output_of
from ckptlaunch.libraries.script import Script
from ckptlaunch.planning.plan import Plan, job_as_stored

JOIN_SECONDS = 900
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # SLURM numbers a batch script or an interactive shell from here
# Its groups, joined, are the first name in a list of nodes: gpu07-ib in `gpu[07-09]-ib,cpu3`.
_FIRST_NODE = re.compile(r"([^,\[]+)(?:\[(\d+)[^\]]*\]([^,\[]*))?")
_MODEL_NAMES = ("model", "teacher", "reward_models")
_OWN_TO_A_NODE = (*_MODEL_NAMES, "gpu_memory", "host_memory", "env", "required_env", "slurm", "versions")
# These change no training, and a node may lack the data that gives the tokens.
_ONLY_REPORTED = ("dataset", "epochs", "tokens", "price")
# Script arguments that set how many collectives a rank joins, or what it computes.
_SHARED_ARGUMENTS = (
    "max_steps",
    "num_train_epochs",
    "learning_rate",
    "seed",
    "logging_steps",
    "eval_strategy",
    "eval_steps",
    "save_strategy",
    "save_steps",
)


class Node(NamedTuple):
    """One node of a run, and where it meets the others."""

    rank: int = 0
    total: int = 1
    address: str = "127.0.0.1"  # of node 0
    port: int = 0
    timeout: int = JOIN_SECONDS  # how long it waits for them


def find_node(count: int, rank: int | None, address: str | None, port: int | None, timeout: int) -> Node:
    """Completes what the flags say of this node from the environment."""
    if _number_in("SLURM_LOCALID") and rank is None:
        raise InputError(
            "srun started several tasks on this node, but one task starts all the ranks of a node. "
            "Add --ntasks-per-node=1."
        )
    if count == 1:
        if rank:
            raise InputError(f"--node-rank is {rank}, and the job has one node. Add --nodes.")
        return Node()
    if rank is None:
        rank = _rank_from_scheduler(count)
    address = (
        address or os.environ.get("MASTER_ADDR") or os.environ.get("PET_MASTER_ADDR") or _slurm_address()
    )
    if rank is None or not address:
        raise InputError(
            f"For a job on {count} nodes, run this command once on each node. Give --node-rank and "
            "--main-address, or set NODE_RANK and MASTER_ADDR, or submit it with --slurm."
        )
    if rank >= count:
        raise InputError(
            f"The node rank is {rank}, and {count} nodes are numbered from 0. Change it, or --nodes."
        )
    port = port or _number_in("MASTER_PORT", "PET_MASTER_PORT") or _slurm_port() or DEFAULT_PORT
    if port > 65535:
        raise InputError(f"MASTER_PORT is {port}, and ports end at 65535. Choose a lower one.")
    return Node(rank=rank, total=count, address=address, port=port, timeout=timeout)


def _number_in(*names: str) -> int | None:
    """Reads the first of these variables that is set."""
    name = next((name for name in names if os.environ.get(name)), None)
    if name is None:
        return None
    if not re.fullmatch(r"[0-9]{1,10}", value := os.environ[name].strip()):
        raise InputError(f"{name} is {shown(value)}, which is not a whole number. Correct it, or unset it.")
    return int(value)


def _rank_from_scheduler(count: int) -> int | None:
    rank = _number_in("NODE_RANK", "PET_NODE_RANK", "JOB_COMPLETION_INDEX")
    if rank is None and is_kubernetes_replica():
        rank = _number_in("RANK")
    if rank is not None or "SLURM_JOB_ID" not in os.environ:
        return rank
    if (step := _number_in("SLURM_STEP_ID")) is None or step >= _FIRST_SPECIAL_STEP:
        raise InputError(
            f"The job has {count} nodes, and this command runs on one. Start it with "
            "`srun --ntasks-per-node=1 ckptlaunch run ...`, or add --nodes 1."
        )
    return _number_in("SLURM_NODEID")


def _slurm_address() -> str | None:
    """Asks SLURM for the address of the job's first node, whose name need not resolve."""
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST")
    if not nodes or not (first := _FIRST_NODE.match(nodes)):
        return None
    name = "".join(first.groups(""))
    address = re.search(r"NodeAddr=(\S+)", output_of(["scontrol", "show", "node", name]))
    return address[1] if address else name


def _slurm_port() -> int | None:
    job_id = _number_in("SLURM_JOB_ID")
    return slurm_port(job_id) if job_id else None


def is_loopback(address: str) -> bool:
    """Whether only this machine can reach the address.

    By name only `localhost` counts: Debian gives a machine's own name a loopback address too.
    """
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def port_is_taken(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(5)
        return probe.connect_ex(("127.0.0.1", port)) == 0


def shared_settings(plan: Plan, script: Script) -> dict[str, Any]:
    """What must be the same on every node. A model's folder may differ, so its size stands for it."""
    job = job_as_stored(plan.spec)
    settings = script.settings
    return (
        {key: value for key, value in job.items() if key not in (*_OWN_TO_A_NODE, *_ONLY_REPORTED)}
        | {"kernels": "liger" if job["kernels"] == "liger" else "hub or none"}  # `Peers` settles which
        | {"the model's size": plan.shape and plan.shape.parameters}
        | dict(plan.spec.training.versions)
        | {f"--{name}": str(settings[name]) for name in _SHARED_ARGUMENTS if name in settings}
    )
