"""The words of the `ckptlaunch run` that does what a shell script does."""

from collections.abc import Collection

from ckptlaunch.commands.command_request import Commanded
from ckptlaunch.job.schema import change_flags
from ckptlaunch.planning.plan import Plan
from ckptlaunch.shell.unresolved import is_unresolved


def matching_options(commanded: Commanded, plan: Plan, given: Collection[str]) -> list[str]:
    """What the script asks of SLURM, with the user's own SLURM options. Keys that are `given` are left out."""
    if "slurm" not in commanded.pins:
        return []
    machine, slurm = plan.spec.machine, plan.spec.overrides.public.slurm
    keys = {"gpu_type": machine.gpu.name, "gpus": machine.gpus, "nodes": machine.nodes}
    if "host_memory" in commanded.pins:
        keys["host_memory"] = commanded.pins["host_memory"]
    words = ["--slurm", *change_flags({key: value for key, value in keys.items() if key not in given})]
    for name, value in slurm["options"].items():
        words += ["--slurm-option", f"{name}={value}" if value else name]
    for line in slurm["setup"]:
        words += ["--slurm-setup", line]
    return words


def matching_command(commanded: Commanded) -> list[str]:
    """The script's command with its variables, and without the options that `run` works out for itself."""
    command, table = commanded.command, commanded.command.launcher
    is_submitted, has_one_node = "slurm" in commanded.pins, commanded.pins.get("nodes", 1) == 1
    dropped: set[int] = set()
    for name, positions in command.positions.items():
        is_unknown = is_unresolved(str(command.options.get(name)))
        is_not_needed = name in table.replaced or (name in table.meeting and has_one_node)
        if (is_unknown and is_not_needed) or (is_submitted and name in table.meeting):
            dropped |= set(positions)
    variables = [f"{name}={value}" for name, value in commanded.pins.get("env", {}).items()]
    return [*variables, *(word for position, word in enumerate(command.words) if position not in dropped)]
