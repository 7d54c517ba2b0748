"""The environment variables that a plan assumes."""

from ckptlaunch.hardware.gpus import find_gpu
from ckptlaunch.job import Job

GLOO_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": ("lo", "ranks on one machine talk over loopback")}


def assumed_variables(job: Job) -> dict[str, tuple[str, str]]:
    """Name → (value, reason). They are defaults: the user's own environment and the job's `env` win."""
    gpu, variables = find_gpu(job.gpu_type, job.gpu_memory), {}
    if gpu.name != "cpu":
        variables["PYTORCH_CUDA_ALLOC_CONF"] = (
            "expandable_segments:True",
            "keeps the allocator's slack within the margin",
        )
    if job.gpus > 1 and not gpu.peer_to_peer:
        variables["NCCL_P2P_DISABLE"] = (
            "1",
            f"a {gpu.name} has no working peer-to-peer, and NCCL would hang",
        )
    if gpu.name == "cpu" and job.nodes == 1:
        variables |= GLOO_ON_LOOPBACK
    return {name: setting for name, setting in variables.items() if name not in job.env}
