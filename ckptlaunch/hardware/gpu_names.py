"""Find the card that a name means, as people type it or as nvidia-smi spells it."""

import re

from ckptlaunch.common.errors import InputError, did_you_mean, shown
from ckptlaunch.common.units import GIB
from ckptlaunch.hardware.gpus import CPU, GPUS, Gpu

# A name that leaves the size out means the smaller card: a plan for it fits on both.
_SHORT_NAMES = {
    "a100": "a100-40gb",
    "a100-pcie": "a100-40gb-pcie",
    "v100": "v100-16gb",
    "v100-pcie": "v100-16gb-pcie",
    "a800": "a800-80gb",
    "a800-pcie": "a800-80gb-pcie",
    "h100": "h100-80gb",
    "h100-pcie": "h100-80gb-pcie",
    "rtx-3080": "rtx-3080-10gb",
    "rtx-4060-ti": "rtx-4060-ti-8gb",
    "rtx-5060-ti": "rtx-5060-ti-8gb",
    "mi250x/mi250": "mi250x",
}
_NOISE = re.compile(
    r"nvidia|tesla|geforce|amd|instinct|oam|vf|ac|sxm\d?|hbm\d?e?|generation|blackwell|workstation|server|edition|max|q"
)
_SIZE = re.compile(r"(\d{1,4})gb")
_LEAST_SHARE_OF_THE_NAMED_SIZE = 0.85  # that torch reports
# What the name of a card outside the table still tells.
_CONSUMER_CARD = re.compile(r"geforce|[rg]tx[\s_-]*\d0[5-9]0", re.IGNORECASE)
_UNIFIED_MEMORY = re.compile(r"jetson|orin|thor|mi300a", re.IGNORECASE)


def lookup(spelling: str) -> Gpu | None:
    words = _words(spelling)
    if words == ["cpu"]:
        return CPU
    without_bus = [word for word in words if word != "pcie"]
    without_refresh = [word for word in without_bus if word != "super"]
    return _named(words) or _named(without_bus) or _named(without_refresh)


def _named(words: list[str]) -> Gpu | None:
    """The card with this name, which may add the size that the card is sold with, as in "rtx-4090-24gb"."""
    sizes = [int(size[1]) for word in words if (size := _SIZE.fullmatch(word))]
    if gpu := _in_table("-".join(words)):
        return gpu
    gpu = _in_table("-".join(word for word in words if not _SIZE.fullmatch(word)))
    return gpu if gpu and sizes and _is_sold_as(gpu, sizes[0]) else None


def _in_table(name: str) -> Gpu | None:
    found = (GPUS.get(_SHORT_NAMES.get(each, each)) for each in (name, f"rtx-{name}"))
    return next(filter(None, found), None)


def _words(spelling: str) -> list[str]:
    """The words of a name that tell cards apart, spelt and ordered as in the table."""

    def in_gb(size: re.Match[str]) -> str:
        return size[0] if size[0] == "10g" else f"{size[1]}gb"  # the G of an A10G is no size

    text = re.sub(r"(\d+)\s*g(i?b)?\b", in_gb, spelling.lower())
    text = re.sub(r"rtx(?=[a\d])", "rtx-", text)
    text = re.sub(r"(?<=\d)(ti|d|super)\b", r"-\1", text)
    words = [word for word in re.split(r"[\s_-]+", text) if word and not _NOISE.fullmatch(word)]
    return sorted(words, key=lambda word: word == "pcie")  # the bus goes last


def _is_sold_as(gpu: Gpu, gigabytes: int) -> bool:
    if gpu.name == "gh200":
        return True  # the size in its name may be its host's memory
    return _LEAST_SHARE_OF_THE_NAMED_SIZE * gigabytes < gpu.gibibytes <= gigabytes


def may_mean(spelling: str, gpu: Gpu) -> bool:
    """Whether a name is this card's, with nothing left out but its size or its bus."""
    typed = set(_words(spelling))
    own = set(gpu.name.split("-"))
    if "sxm" in spelling.lower() and "pcie" in own:
        return False
    return typed <= own and all(word == "pcie" or _SIZE.fullmatch(word) for word in own - typed)


def find_gpu(spelling: str, memory: int | None = None) -> Gpu:
    """The card that a name means. One outside the table needs its `memory`."""
    if gpu := lookup(spelling):
        return gpu
    if memory is None:
        raise InputError(
            f"gpu_type: unknown GPU {shown(spelling)}.{did_you_mean(spelling, GPUS)} "
            "`ckptlaunch gpus` lists the table; for another card, add --gpu-memory."
        )
    return _stand_in(spelling, memory)


def _stand_in(name: str, memory: int) -> Gpu:
    """A card outside the table, with the speed and the links of the one that is nearest to it in memory."""
    usual = (gpu for gpu in GPUS.values() if gpu.has_bf16 and not gpu.shares_host_memory)
    nearest = min(usual, key=lambda gpu: (abs(gpu.memory - memory), gpu.half_tflops))
    return nearest._replace(
        name=name,
        gibibytes=memory / GIB,
        peer_to_peer=not _CONSUMER_CARD.search(name),
        shares_host_memory=bool(_UNIFIED_MEMORY.search(name)),
        taken_for=nearest.name,
    )
