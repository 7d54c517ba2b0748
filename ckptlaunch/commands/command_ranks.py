"""How many ranks a command starts, on which cards, and where its nodes meet."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ckptlaunch.check.launch import Launch
from ckptlaunch.commands import launchers
from ckptlaunch.commands.training_command import Command
from ckptlaunch.common.documents import read_text
from ckptlaunch.common.errors import InputError, shown
from ckptlaunch.job.schema import parse_value
from ckptlaunch.planning.machine_defaults import GPUS_PER_NODE
from ckptlaunch.shell.unresolved import is_unresolved

VISIBLE = "CUDA_VISIBLE_DEVICES"
MEETING_VARIABLES = {"NODE_RANK": "node_rank", "MASTER_ADDR": "main_address", "MASTER_PORT": "main_port"}
COUNTING_OPTIONS = ("nproc_per_node", "nnodes", "num_processes", "num_machines", "num_gpus", "num_nodes")
_EVERY_DEVICE = ("gpu", "auto", "cpu", "xpu")
_USUAL_HOSTFILE = "/job/hostfile"

Hosts = dict[str, list[str]]  # each with the GPUs to use on it


class Ranks:
    """Works out the job keys of the machine. `flags` are ckptlaunch's own, which overrule the command."""

    def __init__(self, command: Command, launch: Launch, flags: Mapping[str, Any]) -> None:
        self.command, self.launch, self.flags = command, launch, flags

    def job_keys(self) -> dict[str, Any]:
        table = self.command.launcher
        if table is launchers.ACCELERATE:
            gpus, nodes = self._of_accelerate()
        elif table is launchers.PYTHON:
            gpus, nodes = self._of_python()
        else:
            on_each, nodes = self._of_deepspeed() if table is launchers.DEEPSPEED else self._of_torchrun()
            nodes = self.flags.get("nodes", nodes)
            gpus = on_each and on_each * nodes
        keys = self.command.allocation.machine_keys()
        if self._uses_cpu:
            keys["gpu_type"] = "cpu"
        if gpus:
            keys["gpus"] = parse_value("gpus", gpus)
        elif "gpus" not in self.flags and table is not launchers.PYTHON:
            self.command.notes.append(
                "The command does not say how many GPUs to use. Give --gpus to plan for a certain number."
            )
        # Otherwise the nodes follow from the GPUs, also if a flag changes those.
        if nodes > 1 or (gpus or 0) > GPUS_PER_NODE:
            keys["nodes"] = parse_value("nodes", nodes)
        return keys

    @property
    def _uses_cpu(self) -> bool:
        switches = (self.launch.option(name).switch for name in ("cpu", "use_cpu"))
        by_name = self.launch.distributed_type == "MULTI_CPU" or self.command.text("nproc_per_node") == "cpu"
        return any(switches) or by_name

    @property
    def _visible(self) -> int | None:
        """The GPUs on each node, where the command or its allocation says."""
        selection = self.command.variables.get(VISIBLE, "")
        if selection and selection != "-1" and not is_unresolved(selection):
            return len(selection.strip(", ").split(","))
        return self.command.allocation.gpus_a_node

    def _number(self, option: str, text: str | None = None) -> int | None:
        text = text or self.command.text(option)
        if text is None or text == "-1":  # DeepSpeed's way to say all
            return None
        if not re.fullmatch(r"0*[1-9][0-9]{0,5}", text.strip()):
            raise InputError(
                f"{self.command.launcher.name}'s --{option} is {shown(text)}. Give a number from 1."
            )
        return int(text)

    def _of_python(self) -> tuple[int | None, int]:
        allocation = self.command.allocation
        if allocation.has_srun and allocation.tasks > 1:
            return allocation.tasks, allocation.nodes
        # By itself a Trainer spreads its batch over every GPU that it sees, and a loop uses one.
        script = self.launch.script
        return 1 if script and script.trainer == "custom" else self._visible, 1

    def _of_torchrun(self) -> tuple[int | None, int]:
        def given(option: str) -> str | None:
            name = f"PET_{option.upper()}"  # torchrun also reads each option from such a variable
            by_variable = self.command.variables.get(name) or os.environ.get(name, "1")
            text = str(self.command.options.get(option, by_variable))
            return None if is_unresolved(text) else text

        fewest, _, most = (given("nnodes") or "1").partition(":")
        if most not in ("", fewest):
            self.command.notes.append(
                f"--nnodes allows {fewest} to {most} nodes, and the plan is for {fewest}."
            )
        on_each = given("nproc_per_node")
        counted = (
            self._visible if on_each in (None, *_EVERY_DEVICE) else self._number("nproc_per_node", on_each)
        )
        return counted, self._number("nnodes", fewest) or 1

    def _of_accelerate(self) -> tuple[int | None, int]:
        ids = self.launch.option("gpu_ids").value
        if ids not in (None, "all"):
            listed = ids if isinstance(ids, list) else [ids]
            self.command.variables[VISIBLE] = ",".join(map(str, listed)).strip("[]").replace(" ", "")
        if self.launch.distributed_type == "NO" and not self.launch.option("use_megatron_lm").switch:
            return 1, 1
        gpus, nodes = (
            self._number(name, None if (value := self.launch.option(name).value) is None else str(value))
            for name in ("num_processes", "num_machines")
        )
        nodes = nodes or 1
        if gpus is None:
            return self._visible and self._visible * nodes, nodes
        return max(gpus - gpus % nodes, nodes), nodes  # as the launcher rounds it

    def _of_deepspeed(self) -> tuple[int | None, int]:
        on_each, nodes = self._number("num_gpus"), self._number("num_nodes")
        hosts = self._hosts()
        if not hosts:
            return on_each or self._visible, nodes or 1
        used = list(hosts.values())[:nodes]
        if on_each is None and len({len(slots) for slots in used}) > 1:
            raise InputError("The hosts of this command have different numbers of GPUs. Give --num_gpus.")
        if len(used) == 1 and used[0] and not self.command.options.keys().isdisjoint(("include", "exclude")):
            self.command.variables[VISIBLE] = ",".join(used[0])
        return on_each or len(used[0]) or self._visible, len(used)

    def _hosts(self) -> Hosts:
        listed = self._hostfile()
        if included := _selection(self.command.text("include")):
            return {host: slots or listed.get(host, []) for host, slots in included.items()}
        excluded = _selection(self.command.text("exclude"))
        if excluded and not listed:
            self.command.gaps["exclude"] = (
                "It is not known how many GPUs are left after --exclude. Use --include instead."
            )
        left = {
            host: [slot for slot in slots if slot not in (excluded.get(host) or ())]
            for host, slots in listed.items()
            if excluded.get(host) != []
        }
        return {host: slots for host, slots in left.items() if slots}

    def _hostfile(self) -> Hosts:
        command = self.command
        name = command.text("hostfile") or _USUAL_HOSTFILE
        text = command.written.get(os.path.abspath(name))  # noqa: PTH100
        if text is None and os.path.isfile(name):  # noqa: PTH113
            text = read_text(Path(name))
        if text is None or is_unresolved(text):
            is_needed = (
                command.text("hostfile") not in (None, "", "None") and "num_nodes" not in command.options
            )
            if is_needed and "gpus" not in self.flags:
                command.gaps["hostfile"] = f"The hosts in {name} are not known. Give --gpus and --nodes."
            return {}
        hosts = re.findall(r"(?m)^\s*([^#\s]+)\s+slots=([0-9]{1,3})", text)
        return {host: [str(slot) for slot in range(int(slots))] for host, slots in hosts}


def _selection(text: str | None) -> Hosts:
    """Reads DeepSpeed's `host:0,1@other`."""
    entries = (entry.partition(":") for entry in (text or "").split("@") if entry)
    return {host: list(dict.fromkeys(filter(None, slots.split(",")))) for host, _, slots in entries}


def meeting_place(command: Command, launch: Launch) -> dict[str, Any]:
    """This node's rank and the main node's address and port, under the names of `run`'s options."""
    given = {ours: command.variables.get(name) for name, ours in MEETING_VARIABLES.items()}
    for name, ours in command.launcher.meeting.items():
        value = command.options.get(name, launch.option(name).value)
        given[ours] = given.get(ours) if value in (None, "") else str(value)
    if endpoint := given.pop("endpoint", None):
        address, colon, port = endpoint.rpartition(":")
        given |= (
            {"main_address": address.strip("[]"), "main_port": port} if colon else {"main_address": endpoint}
        )
    place: dict[str, Any] = {
        name: value for name, value in given.items() if value and not is_unresolved(value)
    }
    for name in place.keys() & {"node_rank", "main_port"}:
        if not re.fullmatch(r"-1|[0-9]{1,6}", place[name]):
            raise InputError(
                f"The command's {name.replace('_', ' ')} is {shown(place[name])}. Give a number."
            )
        place[name] = int(place[name])
    return {name: value for name, value in place.items() if value != -1}
