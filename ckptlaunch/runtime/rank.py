"""One rank's view of the plan: what to apply, what to say, and when to stop."""

import json
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.units import gib
from ckptlaunch.estimate.memory import Memory
from ckptlaunch.job import Job
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.schema import spelled
from ckptlaunch.job.values import same_value
from ckptlaunch.libraries.script import Script
from ckptlaunch.models.families import known_shape
from ckptlaunch.models.resolve import find_shapes, shape_from_config
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.planning.pins import SPLIT_KEYS
from ckptlaunch.planning.request import contradiction
from ckptlaunch.planning.search import Candidate, estimated
from ckptlaunch.spec import Spec
from ckptlaunch.spec.job_keys import keys_of, spec_from_job, with_keys

_DOES_NOT_FIT = 1
BAD_INPUT = 2


class Rank:
    def __init__(self, plan: Mapping[str, Any], script: Script, ignore_fit: bool) -> None:
        """`plan` is what plan.json holds."""
        self.origins = {key: Origin(source) for key, source in plan["sources"].items()}
        self.planned = spec_from_job(Job(**plan["job"]), self.origins)
        self.in_force: dict[str, Any] = {}  # the job keys that were found to differ from the plan
        self.spec = self.planned  # with those applied
        self.estimated = plan["fits"] is not None
        self.not_understood: list[str] = list(plan["not_understood"])
        self.planned_parameters = plan["model"]["parameters"]
        self.loads_on_host = bool(plan["memory"]["loads_on_host"])
        self.script = script
        self.ignore_fit = ignore_fit
        self.number = int(os.environ.get("RANK", "0"))
        self.trainer: Any = None
        self.added_adapters = False
        self.model_config: dict[str, Any] | None = None
        self.own_split: str | None = None  # why a Trainer's batch must be split as its script says
        self.script_checkpoints = False  # whether its arguments ask for checkpointing
        self.is_launched = False  # by `run`, and not in a rehearsal
        self.has_trained = False  # after which nothing is stopped for its memory
        self.needs_new_plan: str | None = None  # the finding for which it stopped
        self._unreported: list[str] = []

    @classmethod
    def from_folder(cls, folder: Path, script: Script, ignore_fit: bool) -> "Rank":
        rank = cls(json.loads((folder / "plan.json").read_text(encoding="utf-8")), script, ignore_fit)
        rank.is_launched = True
        return rank

    def say(self, message: str) -> None:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print(f"ckptlaunch: {message}", file=sys.stderr, flush=True)

    def stop(self, message: str, exit_code: int) -> NoReturn:
        # Every rank speaks: the first to exit takes the others down, perhaps before they get here.
        print(f"ckptlaunch: {message}", file=sys.stderr, flush=True)
        raise SystemExit(exit_code)

    def asked_for(self, *keys: str) -> bool:
        """Whether the user demanded any of these keys."""
        return any(self.origins[key].is_demand for key in keys)

    @property
    def split_is_allowed(self) -> bool:
        """Whether the user has named the split. That of a preset or a stored plan was chosen for no script."""
        origins = (self.origins[key] for key in SPLIT_KEYS)
        return any(origin.is_named or origin is Origin.STAND_IN for origin in origins)

    def settle(self, key: str, in_script: Any, explicit: bool) -> Any:
        """Chooses between the script's value of a key and the job's, where the job's can still be applied."""
        expected = self._expected(key)
        if same_value(key, expected, in_script):
            return expected
        if self.origins[key].overrules_script or (self.asked_for(key) and not explicit):
            if explicit:
                self.say(f"{key}: {spelled(in_script)} → {spelled(expected)}")
            return expected
        self.confirm(key, in_script)
        return in_script

    def confirm(self, key: str, in_force: Any) -> None:
        """Notes a value that is in force, and stops if a flag or the job file demands another."""
        self.refuse_if_demanded(key, in_force)
        self.note(key, in_force)

    def refuse_if_demanded(self, key: str, in_force: Any) -> None:
        """Stops if a flag or the job file demands another value than the one in force."""
        expected, origin = self._expected(key), self.origins[key]
        if same_value(key, expected, in_force):
            return
        if origin is Origin.JOB_FILE:
            self.stop(str(contradiction(key, expected, in_force)), BAD_INPUT)
        if origin is Origin.FLAG:
            self.stop(
                f"{key} {spelled(expected)} cannot be applied: the script sets {spelled(in_force)}. "
                "Drop the flag, or change the script.",
                BAD_INPUT,
            )

    def note_unknown(self, names: Iterable[str]) -> None:
        """Notes what the real objects show that is not understood, and says so once."""
        known = (*self.not_understood, *self.spec.training.understood)
        if new := [name for name in names if name not in known]:
            self.not_understood += new
            self.say(
                f"not understood, so the estimate may be too low: {', '.join(new)}. The script keeps at least its "
                "own checkpointing, and at most its own micro-batch."
            )

    def note_split(self, micro_batch: int, grad_accum: int) -> None:
        self.note("micro_batch", micro_batch)
        self.note("grad_accum", grad_accum)

    def note(self, key: str, in_force: Any) -> None:
        """Notes a value that is in force, where the job's only described the script."""
        expected = self._expected(key)
        if not same_value(key, expected, in_force):
            self._unreported.append(f"{key} is {spelled(in_force)}, not {spelled(expected)}")
            self.in_force[key] = in_force
            self.spec = with_keys(self.planned, self.in_force)

    def _expected(self, key: str) -> Any:
        if key in self.in_force:
            return self.in_force[key]
        # The terms of the batch are found one at a time, so until then each is what the plan said.
        return keys_of(self.planned if key in ("global_batch", "grad_accum") else self.spec)[key]

    def findings(self) -> dict[str, Any]:
        """What the launcher needs for a new plan, or a retry."""
        return {
            "in_force": self.in_force,
            "own_split_stood": self.own_split is not None or self.spec.training.is_own_loop,
            "own_split_reason": self.own_split,
            "not_understood": self.not_understood,
            "needs_new_plan": self.needs_new_plan,
            "model_config": self.model_config if self.needs_new_plan else None,
        }

    def estimate(self, spec: Spec) -> Candidate | None:
        """The memory and speed of the loaded model under a Spec, if it can be estimated."""
        if not self.estimated:
            return None
        try:
            return estimated(spec, find_shapes(spec.training, self._loaded_shape()))
        except InputError:
            return None

    def stop_for_new_plan(self, finding: str) -> NoReturn:
        """Stops before step 1. `ckptlaunch run` then plans again, with the values that are in force."""
        self.needs_new_plan = finding
        self.stop(finding, _DOES_NOT_FIT)

    def confirm_precision(self) -> None:
        """Stops for a new plan if the precision has turned out different, and the launch was set up for the old one."""
        planned, real = self.planned.training.mixed_precision, self.spec.training.mixed_precision
        layout = self.spec.layout
        dtype_is_ours = self.origins["dtype"] is Origin.PLANNER and "dtype" not in self.in_force
        follows_precision = layout.strategy.uses_deepspeed or (dtype_is_ours and layout.dtype != "fp32")
        if real != planned and follows_precision and self.is_launched and not self.has_trained:
            self.stop_for_new_plan(
                f"the script differs from the plan: mixed_precision is {real}, not {planned}."
            )

    def confirm_fit(self) -> None:
        """Estimates again if anything differs from the plan, and stops if that no longer fits."""
        differences, self._unreported = self._unreported, []
        if not self.estimated:
            return
        try:
            shape = self._loaded_shape()
            if shape is not None and shape.parameters != self.planned_parameters:
                differences.append(
                    f"the model has {shape.parameters:,} parameters, not {self.planned_parameters:,}"
                )
                self.planned_parameters = shape.parameters
            if not differences:
                return
            memory = estimated(self.spec, find_shapes(self.spec.training, shape)).memory
        except InputError as error:
            self.say(
                f"the script differs from the plan ({'; '.join(differences)}), and cannot be estimated again: {error}"
            )
            return
        self._give_verdict(differences, memory)

    def _give_verdict(self, differences: list[str], memory: Memory) -> None:
        verdict = (
            f"the script differs from the plan: {'; '.join(differences)}. It needs "
            f"{gib(memory.required_bytes)} of {gib(memory.capacity_bytes)}"
        )
        if memory.fits:
            self.say(f"{verdict}, {self._how_it_fits(memory)}.")
        elif not (self.has_trained or self.ignore_fit):
            self.stop_for_new_plan(f"{verdict} and {gib(memory.host_bytes)} on the host, which does not fit.")
        else:
            self.say(f"{verdict}, and may run out of memory.")

    def _how_it_fits(self, memory: Memory) -> str:
        if self.not_understood:
            return f"not counting {', '.join(self.not_understood)}"
        return "which still fits" if memory.has_room else "which is tight, so it may run out of memory"

    def _loaded_shape(self) -> ModelShape | None:
        """The loaded model's own shape, where that needs no tracing."""
        config = self.model_config
        if config is None or known_shape("the model", config) is None:
            return None
        return shape_from_config("the model", config, "the loaded model")
