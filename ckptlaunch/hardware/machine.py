"""The hardware that a job is planned for."""

from dataclasses import dataclass

from ckptlaunch.hardware.gpus import Gpu


@dataclass(frozen=True, kw_only=True)
class Machine:
    """On what a job trains. Memory is in bytes, and links are in GB/s."""

    gpu: Gpu
    gpus: int  # over all nodes
    nodes: int
    gpu_memory: int
    host_memory: int | None  # of one node; None when it is not limited
    headroom: float  # the share of each of the two that the planner leaves free
    gpu_context: int | None  # measured or stated, like the next; None leaves it to the estimate
    gpu_tflops: float | None
    gpu_link: float
    node_link: float
    host_link: float
    price: float | None  # of one GPU for an hour, in the user's own currency

    @property
    def gpus_per_node(self) -> int:
        return self.gpus // self.nodes

    @property
    def on_cpu(self) -> bool:
        """Whether the ranks are CPU processes, which stand in for GPUs to try a job out."""
        return self.gpu.is_cpu
