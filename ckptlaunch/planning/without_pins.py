"""Say what a launcher's command pins, and what the planner would choose for the same training without that."""

from collections.abc import Callable
from dataclasses import replace

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.units import gib
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.schema import spelled
from ckptlaunch.planning.layers import Layer
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.request import Request
from ckptlaunch.planning.stored_plans import OVERRIDE_KEYS
from ckptlaunch.spec.job_keys import keys_of
from ckptlaunch.spec.layout import SEARCHED_KEYS, SWITCHED_OFF

_HOW = (*SEARCHED_KEYS, "fsdp_version", *OVERRIDE_KEYS)
_ALWAYS_SHOWN = ("strategy", "micro_batch")


def with_note_on_pins(plan: Plan, request: Request, plan_for: Callable[[Request], Plan]) -> Plan:
    """Adds the note, if a command pins anything. The GPUs, the precision and the global batch stay as they are."""
    pinned = [key for key, origin in request.origins.items() if origin is Origin.COMMAND]
    values = request.values
    listed = [
        key for key in pinned if key not in (*OVERRIDE_KEYS, "env", "slurm", "understood", "host_memory")
    ]
    if not listed:
        return plan
    note = f"The command pins {', '.join(f'{key} {spelled(values[key])}' for key in listed)}."
    if set(pinned).isdisjoint(_HOW):
        note += " It leaves the setup open, so on these GPUs ckptlaunch would choose the same without it."
    else:
        try:
            note += (
                f" Without its pins, ckptlaunch would {_choice(plan, plan_for(_unpinned(request, plan)))}."
            )
        except InputError as error:
            note += f" Without its pins the job cannot be planned: {error}"
    return replace(plan, notes=(note, *plan.notes))


def _unpinned(request: Request, plan: Plan) -> Request:
    batch = plan.spec.training.global_batch
    fixed = {"global_batch": batch}
    if batch % plan.spec.machine.gpus:  # only GPUs that share their sequences can make that batch
        fixed["context_parallel"] = plan.spec.mesh.context

    def opened(layer: Layer) -> Layer:
        if layer.origin is not Origin.COMMAND:
            return layer
        kept = {key: value for key, value in layer.values.items() if key not in _HOW}
        return Layer(Origin.COMMAND, kept | fixed)

    return replace(request, layers=tuple(map(opened, request.layers)), shape=plan.shape)


def _choice(pinned: Plan, free: Plan) -> str:
    before, after = keys_of(pinned.spec), keys_of(free.spec)
    changed = [key for key in SEARCHED_KEYS if before[key] != after[key]]
    shown = (key for key in SEARCHED_KEYS if key in _ALWAYS_SHOWN or key in changed)
    setup = ", ".join(f"{key} {spelled(after[key])}" for key in shown if after[key] != SWITCHED_OFF.get(key))
    memory = free.estimated().memory
    need = gib(memory.required_bytes)
    if not memory.fits:
        return f"find nothing that fits: the nearest setup needs {need}"
    if not changed and pinned.fits:
        return "choose the same setup"
    if not pinned.fits:
        return f"choose {setup}, which fits in {need}"
    speed = pinned.estimated().speed.step_seconds / free.estimated().speed.step_seconds
    return f"choose {setup}, which needs {need} and runs at about {speed:.2f}× the speed"
