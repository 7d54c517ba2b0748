"""Hold what a trial trained against what one plain process trained."""

import math
from pathlib import Path
from typing import NamedTuple

from ckptlaunch.common.own_files import read_json
from ckptlaunch.job.choices import Mode, Precision
from ckptlaunch.selftest.results import CheckFailedError
from ckptlaunch.selftest.task_files import OUTPUT
from ckptlaunch.selftest.tiny_weights import Weights, refuse_other_shapes, saved_update

STEPS = 6
SAVED_AT = 3


class Tolerance(NamedTuple):
    """Each is a share of the plain process's figure."""

    loss: float
    gradient_norm: float
    update: float


_IN_32_BITS = Tolerance(loss=1e-4, gradient_norm=1e-3, update=1e-3)
_IN_16_BITS = Tolerance(loss=5e-3, gradient_norm=5e-2, update=0.1)


class Trained(NamedTuple):
    losses: list[float]
    gradient_norms: list[float]
    update: Weights


def read_trained(folder: Path, mode: Mode) -> Trained:
    """Raises CheckFailedError."""
    state = read_json(folder / OUTPUT / "trainer_state.json") or {}
    steps = [entry for entry in state.get("log_history", ()) if "loss" in entry]
    if len(steps) != STEPS:
        raise CheckFailedError(f"It logged {len(steps)} steps, not {STEPS}.")
    return Trained(
        losses=[step["loss"] for step in steps],
        gradient_norms=[step.get("grad_norm", math.nan) for step in steps],
        update=saved_update(folder / OUTPUT, has_adapters=mode != "full"),
    )


def compare(trial: Trained, reference: Trained, precision: Precision) -> str:
    """Says how alike the two are. Raises CheckFailedError at the first difference that rounding cannot explain."""
    tolerance = _IN_32_BITS if precision == "no" else _IN_16_BITS
    series = (
        ("loss", trial.losses, reference.losses, tolerance.loss),
        ("gradient norm", trial.gradient_norms, reference.gradient_norms, tolerance.gradient_norm),
    )
    for step in range(STEPS):
        for what, ours, theirs, allowed in series:
            if not abs(ours[step] - theirs[step]) <= allowed * theirs[step] < math.inf:
                when = "after resuming" if step >= SAVED_AT else "before the checkpoint"
                raise CheckFailedError(
                    f"At step {step + 1}, {when}, the {what} is {ours[step]:.5g}, "
                    f"but in one process it is {theirs[step]:.5g}."
                )
    distance = _distance(trial.update, reference.update)
    if not distance <= tolerance.update:  # which also holds for NaN
        raise CheckFailedError(
            f"The saved weights differ from one process's by {distance:.2g} of their update, "
            f"and {tolerance.update} is allowed."
        )
    return f"It resumed, and its weights differ from one process's by {distance:.2g} of their update."


def _distance(ours: Weights, theirs: Weights) -> float:
    refuse_other_shapes(ours, theirs)
    apart = sum(float(((ours[name] - theirs[name]) ** 2).sum()) for name in theirs)
    moved = sum(float((weight**2).sum()) for weight in theirs.values())
    if not moved:
        raise CheckFailedError("One plain process left its weights as they were, so nothing can be compared.")
    return math.sqrt(apart / moved)
