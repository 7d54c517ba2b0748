"""`ckptlaunch gpus`"""

import click

from ckptlaunch.cli.screen import Screen
from ckptlaunch.common.units import gib
from ckptlaunch.hardware import detect
from ckptlaunch.hardware.gpus import GPUS
from ckptlaunch.hardware.visible_gpus import DetectionError, visible_devices


@click.command()
def gpus() -> None:
    """List the GPU table, and what this machine has."""
    rows = [
        (
            gpu.name,
            f"{gpu.gibibytes:.2f}",
            "yes" if gpu.has_bf16 else "no",
            f"{gpu.half_tflops:g}",
            f"{gpu.gpu_link:g}",
            f"{gpu.host_link:g}",
        )
        for gpu in GPUS.values()
    ]
    screen = Screen()
    headings = ("gpu_type", "GiB", "bf16", "TFLOPS", "GPU link GB/s", "host link GB/s")
    screen.table(headings, rows, right=(1, 3, 4, 5))
    screen.line()
    screen.line(f"This machine: {_gpus_here()}; {gib(detect.host_memory())} of host memory.", hang=2)


def _gpus_here() -> str:
    try:
        return ", ".join(f"{device.name} ({gib(device.usable)})" for device in visible_devices()) or "no GPU"
    except DetectionError as error:
        return str(error)
