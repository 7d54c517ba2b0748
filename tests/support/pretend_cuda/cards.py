"""The cards that the environment asks for. Run as a script, this file is nvidia-smi."""

import os
import sys
from typing import NamedTuple

CARD_VARIABLE = "PRETEND_CUDA_CARD"
COUNT_VARIABLE = "PRETEND_CUDA_COUNT"


class Card(NamedTuple):
    name: str
    listed_mib: int
    usable_mib: int  # without what the driver keeps
    capability: tuple[int, int]
    multiprocessors: int
    memory_clock_khz: int
    memory_bus_bits: int


CARDS = {
    "h100": Card("NVIDIA H100 80GB HBM3", 81_559, 81_090, (9, 0), 132, 2_619_000, 5120),
    "t4": Card("Tesla T4", 15_360, 14_913, (7, 5), 40, 5_001_000, 256),
}


def card():
    return CARDS[os.environ[CARD_VARIABLE]]


def installed_numbers():
    return [str(number) for number in range(int(os.environ[COUNT_VARIABLE]))]


def visible_count():
    selection = os.environ.get("CUDA_VISIBLE_DEVICES")
    if selection is None:
        return len(installed_numbers())
    return len(set(selection.split(",")) & set(installed_numbers()))


def _fields(number):
    return {
        "index": number,
        "uuid": f"GPU-{number:0>8}",
        "name": card().name,
        "count": len(installed_numbers()),
        "memory.total": card().listed_mib,
        "memory.free": card().usable_mib,
        "compute_cap": "{}.{}".format(*card().capability),
        "mig.mode.current": "Disabled",
        "compute_mode": "Default",
        "driver_version": "580.65.06",
    }


def _nvidia_smi(command, *_):
    numbers = installed_numbers()
    if command.startswith("--query-gpu="):
        names = command.partition("=")[2].split(",")
        for number in numbers:
            print(*(_fields(number).get(name, "[N/A]") for name in names), sep=", ")
    elif command == "topo":
        print("", *(f"GPU{number}" for number in numbers), sep="\t")
        for row in numbers:
            print(f"GPU{row}", *("X" if row == column else "OK" for column in numbers), sep="\t")
    else:
        sys.exit(f"The pretend nvidia-smi does not know {command}.")


if __name__ == "__main__":
    _nvidia_smi(*sys.argv[1:] or ["its summary"])
