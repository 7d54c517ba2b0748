"""job.sbatch: what to ask SLURM for, from the plan."""

import math
import re

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.ports import SLURM_PORT_IN_BASH
from ckptlaunch.common.secrets import hide, is_secret
from ckptlaunch.common.units import GIB
from ckptlaunch.estimate.legacy import offloads_state
from ckptlaunch.planning.plan import Plan
from ckptlaunch.render.checksums import with_checksums, without_checksums
from ckptlaunch.render.plan_files import render_files, render_template

_CPUS_A_GPU = 4
_CPUS_A_GPU_WITH_OFFLOAD = 8  # the optimizer then steps on them
_HOST_MARGIN, _LAUNCHER_BYTES = 1.2, GIB
_SECONDS_TO_SAVE, _SAVED_PARAMETERS_A_SECOND = 120, 20e6  # about 300 MB/s, with optimizer state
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
    slurm = plan.job.slurm
    for text in (*slurm["setup"], *(f"{name}={value}" for name, value in slurm["options"].items())):
        assigned = re.findall(r"([\w-]+)=(?![\"']?[$`])(\S+)", text)
        if hide(text) != text or any(is_secret(*pair) for pair in assigned):
            raise InputError(
                "A slurm setting holds a secret, and those are not written to files. Export it before you submit: "
                "the job inherits it."
            )
    sbatch = render_template(
        "job.sbatch", plan, directives=_directives(plan), for_a_script=for_a_script, port=SLURM_PORT_IN_BASH
    )
    files = render_files(plan)
    return with_checksums({**files, "launch.sh": without_checksums(files["launch.sh"]), "job.sbatch": sbatch})


def _directives(plan: Plan) -> list[str]:
    own = plan.job.slurm["options"]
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
    job, ranks = plan.job, plan.job.gpus // plan.job.nodes
    on_cpu, offloads = job.gpu_type == "cpu", bool(offloads_state(job))
    resources: dict[str, object] = {"job-name": "ckptlaunch", "nodes": job.nodes, "ntasks-per-node": 1}
    if not on_cpu:
        resources["gpus-per-node"] = ranks
    resources["cpus-per-task"] = ranks * (
        1 if on_cpu else _CPUS_A_GPU_WITH_OFFLOAD if offloads else _CPUS_A_GPU
    )
    if plan.memory:
        needed = plan.memory.host_bytes + on_cpu * ranks * plan.memory.required_bytes
        wanted = math.ceil((needed * _HOST_MARGIN + _LAUNCHER_BYTES) / GIB) * GIB
        resources["mem"] = f"{min(wanted, job.host_memory or wanted) // 2**20}M"
    warning = _SECONDS_TO_SAVE + 60 * int((plan.trainable_parameters or 0) / _SAVED_PARAMETERS_A_SECOND / 60)
    resources |= {"requeue": "", "signal": f"B:USR1@{min(warning, 3600)}", "open-mode": "append"}
    return {name: str(value) for name, value in resources.items()}


def _quoted(value: str) -> str:
    """As sbatch reads a directive, which is not quite as a shell would."""
    return value if re.fullmatch(r"[^\s#\"'\\]+", value) else '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
