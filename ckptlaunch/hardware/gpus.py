"""The GPU table.

Memory is the total that torch reports, which is less than the name says. Where drivers disagree it is the
lower figure. Compute and memory bandwidth are the makers' dense figures, with fp32 accumulation. The two
links are what collectives and pinned copies reach in practice, in one direction.
"""

import re
from typing import NamedTuple

from ckptlaunch.common.errors import InputError, did_you_mean, shown
from ckptlaunch.common.units import GIB

# In GB/s.
_SLOWEST_NVLINK_SERVER = 200
_EIGHT_200_GBIT_PORTS = 200.0
_ONE_100_GBIT_PORT = 12.5

_LEAST_SHARE_OF_THE_NAMED_SIZE = 0.85  # that torch reports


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

    @property
    def memory(self) -> int:
        return int(self.gibibytes * GIB)

    @property
    def is_cpu(self) -> bool:
        return self.name == "cpu"

    @property
    def has_bf16(self) -> bool:
        return self.generation not in ("volta", "turing")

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
        Gpu("t4", "turing", 14.56, 65, 8.1, 320, 4, 6),
        Gpu("v100-16gb", "volta", 15.77, 125, 15.7, 900, 110, 12),
        Gpu("v100-32gb", "volta", 31.73, 125, 15.7, 900, 110, 12),
        Gpu("rtx-3060", "ampere", 11.63, 25.5, 12.7, 360, 5, 22, peer_to_peer=False),
        Gpu("rtx-3090", "ampere", 23.56, 71, 35.6, 936, 5, 22, peer_to_peer=False),
        Gpu("rtx-a5000", "ampere", 23.55, 111, 27.8, 768, 8, 22),
        Gpu("rtx-a6000", "ampere", 47.40, 155, 38.7, 768, 8, 22),
        Gpu("a10", "ampere", 21.98, 125, 31.2, 600, 8, 22),
        Gpu("a10g", "ampere", 21.98, 70, 31.5, 600, 5, 12, peer_to_peer=False),
        Gpu("a40", "ampere", 44.34, 150, 37.4, 696, 8, 22),
        Gpu("a100-40gb", "ampere", 39.38, 312, 19.5, 1555, 200, 22),
        Gpu("a100-40gb-pcie", "ampere", 39.38, 312, 19.5, 1555, 12, 22),
        Gpu("a100-80gb", "ampere", 79.15, 312, 19.5, 2039, 200, 22),
        Gpu("a100-80gb-pcie", "ampere", 79.15, 312, 19.5, 1935, 12, 22),
        Gpu("a800-80gb", "ampere", 79.15, 312, 19.5, 2039, 140, 22),
        Gpu("rtx-4080", "ada", 15.57, 97, 48.7, 717, 5, 22, peer_to_peer=False),
        Gpu("rtx-4090", "ada", 23.51, 165, 82.6, 1008, 8, 22, peer_to_peer=False),
        Gpu("rtx-6000-ada", "ada", 47.38, 364, 91.1, 960, 12, 22),
        Gpu("l4", "ada", 21.95, 121, 30.3, 300, 8, 12),
        Gpu("l40", "ada", 44.32, 181, 90.5, 864, 12, 22),
        Gpu("l40s", "ada", 44.32, 362, 91.6, 864, 12, 22),
        Gpu("h100-80gb", "hopper", 79.10, 989, 67, 3350, 350, 45),
        Gpu("h100-80gb-pcie", "hopper", 79.10, 756, 51, 2000, 25, 45),
        Gpu("h100-nvl", "hopper", 93.00, 835, 60, 3900, 25, 45),
        Gpu("gh200", "hopper", 94.50, 989, 67, 4000, 350, 300),
        Gpu("h200", "hopper", 139.72, 989, 67, 4800, 350, 45),
        Gpu("rtx-5090", "blackwell", 31.35, 209, 104.8, 1792, 15, 45, peer_to_peer=False),
        Gpu("rtx-pro-6000", "blackwell", 94.97, 503, 126, 1792, 25, 45),
        Gpu("b200", "blackwell", 178.35, 2250, 75, 8000, 650, 45),
        Gpu("gb200", "blackwell", 184.00, 2500, 80, 8000, 650, 150),
        Gpu("mi300x", "cdna3", 191.98, 1307, 163, 5300, 300, 45),
    )
}

# A name that leaves the size out means the smaller card: a plan for it fits on both.
_SHORT_NAMES = {
    "a100": "a100-40gb",
    "v100": "v100-16gb",
    "a800": "a800-80gb",
    "h100": "h100-80gb",
    "h100-pcie": "h100-80gb-pcie",
}
_NOISE = r"nvidia|tesla|geforce|amd|instinct|oam|sxm\d?|hbm\d?e?|generation|blackwell|workstation|server|edition|super"


def lookup(spelling: str) -> Gpu | None:
    """The card that a name means, as typed or as nvidia-smi spells it."""
    words = _words(spelling)
    if words == ["cpu"]:
        return CPU
    without_bus = [word for word in words if word != "pcie"]
    for name in ("-".join(words), "-".join(without_bus)):
        if gpu := GPUS.get(_SHORT_NAMES.get(name, name)) or GPUS.get(f"rtx-{name}"):
            return gpu
    # "rtx-4090-24gb" is the table's card; "rtx-4090-48gb" is not.
    gpu = GPUS.get("-".join(word for word in without_bus if not word.endswith("gb")))
    sizes = [int(word.removesuffix("gb")) for word in without_bus if re.fullmatch(r"\d{1,4}gb", word)]
    return gpu if gpu and sizes and _is_sold_as(gpu, sizes[0]) else None


def _words(spelling: str) -> list[str]:
    """The words of a name that tell cards apart, spelt and ordered as in the table."""

    def in_gb(size: re.Match[str]) -> str:
        return size[0] if size[1] == "10" else f"{size[1]}gb"  # the G of an A10G is no size

    text = re.sub(r"(\d+)\s*g(i?b)?\b", in_gb, spelling.lower())
    text = re.sub(r"rtx(?=[a\d])", "rtx-", text)
    words = [word for word in re.split(r"[\s_-]+", text) if word and not re.fullmatch(_NOISE, word)]
    return sorted(words, key=lambda word: word == "pcie")  # the bus goes last


def _is_sold_as(gpu: Gpu, gigabytes: int) -> bool:
    if gpu.name == "gh200":
        return True  # the size in its name may be its host's memory
    return _LEAST_SHARE_OF_THE_NAMED_SIZE * gigabytes < gpu.gibibytes <= gigabytes


def find_gpu(spelling: str, memory: int | None = None) -> Gpu:
    """The card that a name means. One outside the table needs its `memory`, and gets a mid-range card's speed."""
    if gpu := lookup(spelling):
        return gpu
    if memory is None:
        raise InputError(
            f"gpu_type: unknown GPU {shown(spelling)}.{did_you_mean(spelling, GPUS)} "
            "`ckptlaunch gpus` lists the table; for another card, add --gpu-memory."
        )
    return GPUS["a10"]._replace(name=spelling, gibibytes=memory / GIB)
