"""The GPU table.

Memory is the total that torch reports, which is less than the name says. Where drivers disagree it is the
lower figure. Compute and memory bandwidth are the makers' dense figures, with fp32 accumulation. The two
links are what collectives and pinned copies reach in practice, in one direction.
docs/planning.md credits the sources.
"""

from typing import NamedTuple

from ckptlaunch.common.units import GIB

# In GB/s.
_SLOWEST_NVLINK_SERVER = 140
_EIGHT_200_GBIT_PORTS = 200.0
_ONE_100_GBIT_PORT = 12.5


class Gpu(NamedTuple):
    name: str
    generation: str
    gibibytes: float
    half_tflops: float
    single_tflops: float
    memory_bandwidth: float  # GB/s, like the links
    gpu_link: float
    host_link: float
    peer_to_peer: bool = True
    shares_host_memory: bool = False  # the card and the host draw on one pool
    taken_for: str | None = None  # for a card outside the table: the one whose speed and links it is given

    @property
    def memory(self) -> int:
        return int(self.gibibytes * GIB)

    @property
    def is_cpu(self) -> bool:
        return self.name == "cpu"

    @property
    def has_bf16(self) -> bool:
        return self.generation not in ("pascal", "volta", "turing")

    @property
    def has_flash_attention(self) -> bool:
        return self.has_bf16  # both arrived with Ampere

    @property
    def node_link(self) -> float:
        """The usual network of a server with this card, in GB/s."""
        is_nvlink_server = self.gpu_link >= _SLOWEST_NVLINK_SERVER
        return _EIGHT_200_GBIT_PORTS if is_nvlink_server else _ONE_100_GBIT_PORT


CPU = Gpu(
    name="cpu",
    generation="cpu",
    gibibytes=0,
    half_tflops=0.1,
    single_tflops=0.1,
    memory_bandwidth=10,
    gpu_link=1,
    host_link=10,
)

GPUS = {
    gpu.name: gpu
    for gpu in (
        # name, generation, GiB, 16-bit TFLOPS, fp32 TFLOPS, and in GB/s: memory, GPU link, host link
        Gpu("p100", "pascal", 15.90, 9.5, 9.5, 732, 8, 12),
        Gpu("t4", "turing", 14.56, 65, 8.1, 320, 4, 6),
        Gpu("rtx-2080-ti", "turing", 10.57, 53.8, 13.4, 616, 4, 12, peer_to_peer=False),
        Gpu("v100-16gb", "volta", 15.77, 125, 15.7, 900, 110, 12),
        Gpu("v100-16gb-pcie", "volta", 15.77, 112, 14, 900, 8, 12),
        Gpu("v100-32gb", "volta", 31.73, 125, 15.7, 900, 110, 12),
        Gpu("v100-32gb-pcie", "volta", 31.73, 112, 14, 900, 8, 12),
        Gpu("rtx-3060", "ampere", 11.63, 25.5, 12.7, 360, 5, 22, peer_to_peer=False),
        Gpu("rtx-3070", "ampere", 7.64, 40.6, 20.3, 448, 5, 22, peer_to_peer=False),
        Gpu("rtx-3080-10gb", "ampere", 9.77, 59.5, 29.8, 760, 5, 22, peer_to_peer=False),
        Gpu("rtx-3090", "ampere", 23.56, 71, 35.6, 936, 5, 22, peer_to_peer=False),
        Gpu("rtx-3090-ti", "ampere", 23.55, 80, 40, 1008, 5, 22, peer_to_peer=False),
        Gpu("rtx-a4000", "ampere", 15.74, 76.7, 19.2, 448, 8, 22),
        Gpu("rtx-a5000", "ampere", 23.55, 111, 27.8, 768, 8, 22),
        Gpu("rtx-a6000", "ampere", 47.40, 155, 38.7, 768, 8, 22),
        Gpu("a10", "ampere", 21.98, 125, 31.2, 600, 8, 22),
        Gpu("a10g", "ampere", 21.98, 70, 31.5, 600, 5, 12, peer_to_peer=False),
        Gpu("a30", "ampere", 23.60, 165, 10.3, 933, 12, 22),
        Gpu("a40", "ampere", 44.34, 150, 37.4, 696, 8, 22),
        Gpu("a100-40gb", "ampere", 39.38, 312, 19.5, 1555, 200, 22),
        Gpu("a100-40gb-pcie", "ampere", 39.38, 312, 19.5, 1555, 12, 22),
        Gpu("a100-80gb", "ampere", 79.15, 312, 19.5, 2039, 200, 22),
        Gpu("a100-80gb-pcie", "ampere", 79.15, 312, 19.5, 1935, 12, 22),
        Gpu("a800-80gb", "ampere", 79.15, 312, 19.5, 2039, 140, 22),
        Gpu("a800-80gb-pcie", "ampere", 79.15, 312, 19.5, 1935, 12, 22),
        Gpu("rtx-4060", "ada", 7.60, 30.2, 15.1, 272, 5, 12, peer_to_peer=False),
        Gpu("rtx-4060-ti-8gb", "ada", 7.60, 44.1, 22.1, 288, 5, 12, peer_to_peer=False),
        Gpu("rtx-4060-ti-16gb", "ada", 15.57, 44.1, 22.1, 288, 5, 12, peer_to_peer=False),
        Gpu("rtx-4070", "ada", 11.59, 58.3, 29.1, 504, 5, 22, peer_to_peer=False),
        Gpu("rtx-4070-super", "ada", 11.59, 71, 35.5, 504, 5, 22, peer_to_peer=False),
        Gpu("rtx-4070-ti", "ada", 11.73, 80.2, 40.1, 504, 5, 22, peer_to_peer=False),
        Gpu("rtx-4070-ti-super", "ada", 15.69, 88.2, 44.1, 672, 5, 22, peer_to_peer=False),
        Gpu("rtx-4080", "ada", 15.57, 97, 48.7, 717, 5, 22, peer_to_peer=False),
        Gpu("rtx-4090", "ada", 23.51, 165, 82.6, 1008, 8, 22, peer_to_peer=False),
        Gpu("rtx-4090-d", "ada", 23.55, 147, 73.5, 1008, 8, 22, peer_to_peer=False),
        Gpu("rtx-4000-ada", "ada", 19.56, 106.9, 26.7, 360, 8, 22),
        Gpu("rtx-6000-ada", "ada", 47.38, 364, 91.1, 960, 12, 22),
        Gpu("l4", "ada", 21.95, 121, 30.3, 300, 8, 12),
        Gpu("l20", "ada", 44.39, 119.5, 59.8, 864, 12, 22),
        Gpu("l40", "ada", 44.32, 181, 90.5, 864, 12, 22),
        Gpu("l40s", "ada", 44.32, 362, 91.6, 864, 12, 22),
        Gpu("h100-80gb", "hopper", 79.10, 989, 67, 3350, 350, 45),
        Gpu("h100-80gb-pcie", "hopper", 79.10, 756, 51, 2000, 25, 45),
        Gpu("h100-nvl", "hopper", 93.00, 835, 60, 3900, 25, 45),
        Gpu("h800", "hopper", 79.10, 989, 67, 3350, 160, 45),
        Gpu("h800-pcie", "hopper", 79.10, 756, 51, 2000, 25, 45),
        Gpu("h20", "hopper", 95.00, 148, 44, 4096, 350, 45),
        Gpu("gh200", "hopper", 94.50, 989, 67, 4000, 350, 300),
        Gpu("h200", "hopper", 139.72, 989, 67, 4800, 350, 45),
        Gpu("h200-nvl", "hopper", 139.80, 835, 60, 4800, 25, 45),
        Gpu("rtx-5060-ti-8gb", "blackwell", 7.47, 47.4, 23.7, 448, 8, 22, peer_to_peer=False),
        Gpu("rtx-5060-ti-16gb", "blackwell", 15.44, 47.4, 23.7, 448, 8, 22, peer_to_peer=False),
        Gpu("rtx-5070", "blackwell", 11.45, 61.7, 30.9, 672, 15, 45, peer_to_peer=False),
        Gpu("rtx-5070-ti", "blackwell", 15.44, 87.9, 43.9, 896, 15, 45, peer_to_peer=False),
        Gpu("rtx-5080", "blackwell", 15.47, 112.6, 56.3, 960, 15, 45, peer_to_peer=False),
        Gpu("rtx-5090", "blackwell", 31.35, 209, 104.8, 1792, 15, 45, peer_to_peer=False),
        Gpu("rtx-pro-6000", "blackwell", 94.97, 503, 126, 1792, 25, 45),
        Gpu("gb10", "blackwell", 119.63, 59.4, 29.7, 273, 12, 45, shares_host_memory=True),
        Gpu("b200", "blackwell", 178.35, 2250, 75, 8000, 650, 45),
        Gpu("gb200", "blackwell", 184.00, 2500, 80, 8000, 650, 150),
        Gpu("b300", "blackwell", 267.69, 2250, 75, 8000, 650, 45),
        Gpu("gb300", "blackwell", 276.50, 2500, 80, 8000, 650, 150),
        Gpu("mi250x", "cdna2", 63.98, 191.5, 23.9, 1638, 50, 22),  # one of its two dies, which is one rank
        Gpu("mi300x", "cdna3", 191.69, 1307, 163, 5300, 300, 45),
        Gpu("mi325x", "cdna3", 255.69, 1307, 163, 6000, 300, 45),
        Gpu("mi355x", "cdna4", 287.98, 2500, 157, 8000, 300, 45),
    )
}
