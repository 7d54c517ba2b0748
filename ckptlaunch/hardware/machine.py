"""The hardware that a job is planned for."""

from typing import NamedTuple

from ckptlaunch.hardware.gpus import Gpu, find_gpu
from ckptlaunch.job import Job


class Machine(NamedTuple):
    gpu: Gpu
    gpus: int
    nodes: int
    gpu_memory: int
    host_memory: int | None  # of one node; None when it is reported and not limited

    @property
    def gpus_per_node(self) -> int:
        return self.gpus // self.nodes


def machine_for(job: Job) -> Machine:
    """The machine of a job whose hardware keys are filled in."""
    return Machine(
        find_gpu(job.gpu_type, job.gpu_memory), job.gpus, job.nodes, job.gpu_memory, job.host_memory
    )
