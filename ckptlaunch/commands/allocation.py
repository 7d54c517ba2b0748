"""What a script asks SLURM for, in its #SBATCH lines and its srun options."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.units import GIB, MIB
from ckptlaunch.hardware.gpu_names import lookup
from ckptlaunch.job.withholding import exported
from ckptlaunch.shell.unresolved import is_unresolved, mark

_SHORT_OPTIONS = {
    "A": "account",
    "a": "array",
    "C": "constraint",
    "c": "cpus-per-task",
    "D": "chdir",
    "d": "dependency",
    "e": "error",
    "G": "gpus",
    "J": "job-name",
    "M": "clusters",
    "N": "nodes",
    "n": "ntasks",
    "o": "output",
    "p": "partition",
    "q": "qos",
    "t": "time",
    "w": "nodelist",
    "x": "exclude",
}
_GPU_OPTIONS = ("gres", "gpus-per-node", "gpus", "gpus-per-task")
_TASK_OPTIONS = ("ntasks", "ntasks-per-node", "tasks-per-node", "ntasks-per-gpu")
COUNTING_OPTIONS = ("nodes", *_GPU_OPTIONS, *_TASK_OPTIONS)
_MEMORY_UNITS = {"K": 2**10, "": MIB, "M": MIB, "G": GIB, "T": 2**40}


@dataclass(frozen=True)
class Allocation:
    options: Mapping[str, str] = field(default_factory=dict)  # by their long names; a switch has no text
    has_srun: bool = False  # the command runs once for each task
    setup: tuple[str, ...] = ()  # the lines that load modules and environments

    def _count(self, name: str) -> int | None:
        """A number that stands alone, ends a `gpu:h100:8`, or starts a range."""
        found = re.fullmatch(r"(?:.*:)?([0-9]{1,6})(-\d+)?", self.options.get(name, ""))
        return (int(found[1]) or None) if found else None

    @property
    def _gres(self) -> list[str]:
        entries = (
            entry.removeprefix("gres/").split(":") for entry in self.options.get("gres", "").split(",")
        )
        return next((entry for entry in entries if entry[0] == "gpu"), [])

    @property
    def _tasks_a_node(self) -> int | None:
        return self._count("ntasks-per-node") or self._count("tasks-per-node")

    @property
    def nodes(self) -> int:
        tasks = self._count("ntasks")
        return self._count("nodes") or (
            -(-tasks // self._tasks_a_node) if tasks and self._tasks_a_node else 1
        )

    @property
    def tasks(self) -> int:
        return self._count("ntasks") or self.nodes * (self._tasks_a_node or 1)

    @property
    def gpus_a_node(self) -> int | None:
        if self._gres and not is_unresolved(count := self._gres[-1]):
            return (int(count[:6]) or None) if count.isdecimal() else 1
        total = self._count("gpus") or (self._count("gpus-per-task") or 0) * self.tasks
        return self._count("gpus-per-node") or total // self.nodes or None

    def machine_keys(self) -> dict[str, Any]:
        """The card and the host memory, as job keys."""
        named = [part for option in _GPU_OPTIONS for part in re.split("[:,]", self.options.get(option, ""))]
        constraint = self.options.get("constraint", "")
        if "|" not in constraint:  # which would allow other cards
            named += [constraint.replace("&", " "), *re.split("[&,]", constraint)]
        cards = filter(None, (lookup(name) for name in named if name and not name.isdigit()))
        keys: dict[str, Any] = {"gpu_type": card.name} if (card := next(cards, None)) else {}
        size = re.fullmatch(r"([1-9][0-9]{0,9})([KMGT]?)B?", self.options.get("mem", "").upper())
        return keys | ({"host_memory": int(size[1]) * _MEMORY_UNITS[size[2]]} if size else {})

    def slurm_key(self) -> dict[str, Any]:
        """The job's `slurm`. `run` starts one task on each node, so what is counted by the task is left out."""
        left_out = {"nodes", "gpus", "gpus-per-task", "export", "chdir", *_TASK_OPTIONS}
        if self.tasks > self.nodes:
            left_out |= {"cpus-per-task", "gpu-bind"}
        options = {name: value for name, value in self.options.items() if name not in left_out}
        return {"setup": list(self.setup), "options": options}

    def exported_variables(self) -> dict[str, str]:
        entries = (entry.partition("=") for entry in exported(self.options.get("export", "")))
        return {name: value for name, equals, value in entries if equals}

    def variables(self, folder: str) -> dict[str, str]:
        """What SLURM would tell the script."""
        gpus = self.gpus_a_node
        counts = {
            "NNODES": self.nodes,
            "JOB_NUM_NODES": self.nodes,
            "NTASKS": self.tasks,
            "NTASKS_PER_NODE": self._tasks_a_node,
            "CPUS_PER_TASK": self._count("cpus-per-task"),
            "GPUS_ON_NODE": gpus,
            "GPUS_PER_NODE": self.options.get("gpus-per-node") or gpus,
            "GPUS_PER_TASK": self._count("gpus-per-task"),
            "GPUS": self._count("gpus"),
            "JOB_NAME": self.options.get("job-name"),
            "SUBMIT_DIR": folder,
        }
        known = {f"SLURM_{name}": str(value) for name, value in counts.items() if value}
        at_the_start = ["JOB_ID", "JOB_NODELIST", "NODEID", "PROCID"]
        if "array" in self.options:
            at_the_start.append("ARRAY_TASK_ID")
        return known | {f"SLURM_{name}": mark(f"$SLURM_{name}") for name in at_the_start}

    def within_srun(self, words: Sequence[str]) -> "Allocation":
        """The part of it that an srun with these options uses."""
        step = {name: value for name, value in slurm_options(words).items() if not is_unresolved(value)}
        resets_tasks = not step.keys().isdisjoint(("nodes", *_TASK_OPTIONS))
        kept = {name: value for name, value in self.options.items() if name != "ntasks" or not resets_tasks}
        counts = {name: value for name, value in step.items() if name in COUNTING_OPTIONS or not self.options}
        return Allocation({**kept, **counts}, has_srun=True, setup=self.setup)


def slurm_options(words: Sequence[str]) -> dict[str, str]:
    options = {}
    for word, following in zip(words, [*words[1:], "-"], strict=False):
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
        elif word.startswith("-") and word[1:2] in _SHORT_OPTIONS:
            name, equals, value = _SHORT_OPTIONS[word[1]], word[2:], word[2:].lstrip("=")
        else:
            continue
        options[name] = value if equals or following.startswith("-") else following
    return options


def directives(text: str, name: str) -> Iterator[str]:
    """The words of the #SBATCH lines. sbatch reads none after the first command."""
    for number, line in enumerate(text.splitlines(), start=1):
        if line.startswith("#SBATCH"):
            try:
                yield from shlex.split(line.removeprefix("#SBATCH"), comments=True)
            except ValueError:
                raise InputError(f"{name}:{number}: this #SBATCH line has an open quote. Close it.") from None
        elif line.strip() and not line.lstrip().startswith("#"):
            return
