"""`ckptlaunch presets`"""

import click

from ckptlaunch.cli.screen import Screen
from ckptlaunch.job.job_files import preset_names, read_preset


@click.command()
def presets() -> None:
    """List the ready-made jobs, for --preset."""
    jobs = {name: read_preset(name) for name in preset_names()}
    rows = [
        (name, job["mode"], f"{job['gpus']}×{job['gpu_type']}", f"{job['seq_len']:,}")
        for name, job in jobs.items()
    ]
    Screen().table(("preset", "mode", "GPUs", "tokens"), rows, right=(3,))
