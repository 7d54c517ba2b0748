"""job.sbatch: what to ask SLURM for, from the plan."""

import math
import re
from collections.abc import Mapping
from typing import Any

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.ports import SLURM_PORT_IN_BASH
from ckptlaunch.common.units import GIB, MIB
from ckptlaunch.estimate.memory import Memory
from ckptlaunch.job.withholding import exported
from ckptlaunch.planning.plan import Plan
from ckptlaunch.render.checksums import with_checksums, without_checksums
from ckptlaunch.render.plan_files import render_files, render_template
from ckptlaunch.spec import Spec
from ckptlaunch.spec.resolved import Overrides

_CPUS_PER_GPU = 4
_CPUS_PER_GPU_WITH_OFFLOAD = 8  # the optimizer then steps on them
_SPARE_HOST_MEMORY = 0.2  # for the data set and the file cache, which SLURM counts and the estimate does not
_LEAST_MINUTES_TO_SAVE = 2
_MOST_MINUTES_TO_SAVE = 60
_PARAMETERS_SAVED_PER_MINUTE = 60 * 20_000_000  # about 300 MB/s, with optimizer state
# A user's option on the right takes the place of ours on the left.
_REPLACED_BY = {
    "gpus-per-node": {"gres", "gpus", "gpus-per-task"},
    "cpus-per-task": {"cpus-per-gpu"},
    "mem": {"mem-per-cpu", "mem-per-gpu"},
    "requeue": {"no-requeue"},
}
_SET_BY_THE_PLAN = ("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu")


def render_slurm_files(plan: Plan, for_a_script: bool) -> dict[str, str]:
    """The plan's files with job.sbatch. A plan that was made `for_a_script` is run exactly as it stands."""
    _refuse_secrets(plan.spec.overrides)
    _refuse_lost_variables(plan.spec.overrides.public)
    sbatch = render_template(
        "job.sbatch",
        plan,
        directives=_directives(plan),
        for_a_script=for_a_script,
        port=SLURM_PORT_IN_BASH,
        fallback_mib=_more_that_launch_sh_needs(plan),
    )
    files = render_files(plan)
    return with_checksums({**files, "launch.sh": without_checksums(files["launch.sh"]), "job.sbatch": sbatch})


def _refuse_secrets(overrides: Overrides) -> None:
    """job.sbatch may be submitted from any shell, so it is the user who must put a secret in the environment."""
    given, public = _as_lines(overrides.slurm), _as_lines(overrides.public.slurm)
    if instead := [line for line in public if line not in given]:
        raise InputError(
            "A slurm setting holds a secret, and those are not written to files. Export it before you submit, "
            "so that the job inherits it, and write:\n  " + "\n  ".join(instead)
        )


def _refuse_lost_variables(overrides: Overrides) -> None:
    """Secrets reach the job in sbatch's environment, which an export list without ALL leaves behind."""
    passed_on = exported(overrides.slurm["options"].get("export", "ALL"))
    if "ALL" in map(str.upper, passed_on) or overrides.slurm["setup"]:  # a set-up line may set anything
        return
    if lost := [name for name in overrides.required_env if name not in passed_on]:
        raise InputError(f"The slurm option export keeps {', '.join(lost)} from the job. Add it, or ALL.")


def _as_lines(slurm: Mapping[str, Any]) -> list[str]:
    return [*slurm["setup"], *(f"{name}={value}" for name, value in slurm["options"].items())]


def _directives(plan: Plan) -> list[str]:
    own = plan.spec.overrides.public.slurm["options"]
    if taken := [name for name in _SET_BY_THE_PLAN if name in own]:
        raise InputError(f"The slurm option {taken[0]} is set by the plan. Use --nodes and --gpus.")
    ours = {
        name: value
        for name, value in _resources(plan).items()
        if own.keys().isdisjoint(_REPLACED_BY.get(name, ()))
    }
    return [
        f"--{name}" if value.lower() in ("", "true") else f"--{name}={_quoted(value)}"
        for name, value in (ours | own).items()
        if value.lower() != "false"
    ]


def _resources(plan: Plan) -> dict[str, str]:
    machine = plan.spec.machine
    resources: dict[str, object] = {"job-name": "ckptlaunch", "nodes": machine.nodes, "ntasks-per-node": 1}
    if not machine.on_cpu:
        resources["gpus-per-node"] = machine.gpus_per_node
    resources["cpus-per-task"] = machine.gpus_per_node * _cpus_per_rank(plan.spec)
    if plan.memory and plan.memory_without_run:
        resources["mem"] = f"{_host_memory(plan.memory, plan.memory_without_run) // MIB}M"
    minutes_to_save = (
        _LEAST_MINUTES_TO_SAVE + (plan.trainable_parameters or 0) // _PARAMETERS_SAVED_PER_MINUTE
    )
    warning_seconds = 60 * min(minutes_to_save, _MOST_MINUTES_TO_SAVE)
    resources |= {"requeue": "", "signal": f"B:USR1@{warning_seconds}", "open-mode": "append"}
    return {name: str(value) for name, value in resources.items()}


def _host_memory(under_run: Memory, without_run: Memory) -> int:
    """Enough for launch.sh too, which the job falls back on, unless no node could be expected to grant that."""
    most = under_run.host_capacity_bytes or under_run.usual_host_bytes
    wanted = _with_room(without_run)
    if wanted > most:
        wanted = _with_room(under_run)
    return min(wanted, under_run.host_capacity_bytes or wanted)


def _with_room(memory: Memory) -> int:
    factor = max(1 + _SPARE_HOST_MEMORY, 1 / (1 - memory.headroom))
    return math.ceil(memory.host_bytes * factor / GIB) * GIB


def _more_that_launch_sh_needs(plan: Plan) -> int | None:
    """The MiB of host memory that launch.sh needs, where that is more than `run` does."""
    under_run, without_run = plan.memory, plan.memory_without_run
    if under_run and without_run and without_run.host_bytes > under_run.host_bytes:
        return math.ceil(without_run.host_bytes / MIB)
    return None


def _cpus_per_rank(spec: Spec) -> int:
    if spec.machine.on_cpu:
        return 1
    return _CPUS_PER_GPU_WITH_OFFLOAD if spec.layout.offload.moves_state else _CPUS_PER_GPU


def _quoted(value: str) -> str:
    """Quotes a value as sbatch reads a directive, which is not quite as a shell would."""
    return value if re.fullmatch(r"[^\s#\"'\\]+", value) else '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
