"""One rank's view of the plan: what to apply, what to say, and when to stop."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.units import gib
from ckptlaunch.estimate.legacy import estimate_memory
from ckptlaunch.hardware.machine import machine_for
from ckptlaunch.job import Job
from ckptlaunch.job.schema import changed, spelled
from ckptlaunch.libraries.script import Script
from ckptlaunch.models.families import known_shape
from ckptlaunch.models.resolve import find_model, find_teacher, shape_from_config
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.planning.request import ASKED_FOR, FLAG, JOB_FILE, contradiction, same_value


class Rank:
    def __init__(self, plan: Mapping[str, Any], script: Script, ignore_fit: bool) -> None:
        self.job = Job(**plan["job"])  # becomes what is really in force
        self.sources: dict[str, str] = plan["sources"]
        self.estimated = plan["fits"] is not None
        self.planned_parameters = plan["model"]["parameters"]
        self.loads_on_host = bool(plan["memory"]["loads_on_host"])
        self.script, self.ignore_fit = script, ignore_fit
        self.number = int(os.environ.get("RANK", "0"))
        self.trainer: Any = None
        self.added_adapters = False
        self.model_config: dict[str, Any] | None = None
        self._differences: list[str] = []

    @classmethod
    def from_folder(cls, folder: Path, script: Script, ignore_fit: bool) -> "Rank":
        return cls(json.loads((folder / "plan.json").read_text(encoding="utf-8")), script, ignore_fit)

    def say(self, message: str) -> None:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print(f"ckptlaunch: {message}", file=sys.stderr, flush=True)

    def stop(self, message: str, exit_code: int) -> NoReturn:
        # Every rank speaks: the first to exit takes the others down, perhaps before they get here.
        print(f"ckptlaunch: {message}", file=sys.stderr, flush=True)
        raise SystemExit(exit_code)

    def asked_for(self, key: str) -> bool:
        return self.sources.get(key) in ASKED_FOR

    def settle(self, key: str, in_script: Any, explicit: bool) -> Any:
        """The value to use, where the script has its own and ours can be applied."""
        planned, source = getattr(self.job, key), self.sources.get(key)
        if same_value(key, planned, in_script):
            return planned
        if source == FLAG or (self.asked_for(key) and not explicit):
            if explicit:
                self.say(f"{key}: {spelled(in_script)} → {spelled(planned)}")
            return planned
        self.found(key, in_script)
        return in_script

    def found(self, key: str, in_force: Any, *, describes: bool = False) -> None:
        """Notes what is really in force. `describes`: the job's value was a description, not a demand."""
        planned = getattr(self.job, key)
        if same_value(key, planned, in_force):
            return
        if not describes and self.sources.get(key) == JOB_FILE:
            self.stop(str(contradiction(key, planned, in_force)), 2)
        if not describes and self.sources.get(key) == FLAG:
            self.stop(
                f"{key} {spelled(planned)} cannot be applied: the script sets {spelled(in_force)}. "
                "Drop the flag, or change the script.",
                2,
            )
        self._differences.append(f"{key} is {spelled(in_force)}, not {spelled(planned)}")
        self.job = changed(self.job, **{key: in_force})

    def confirm_fit(self, *, may_stop: bool = True) -> None:
        """Estimates again if anything differs from the plan, and stops if that no longer fits."""
        differences, self._differences = self._differences, []
        if not self.estimated:
            return
        try:
            shape = self._shape()
            if shape is not None and shape.parameters != self.planned_parameters:
                differences.append(
                    f"the model has {shape.parameters:,} parameters, not {self.planned_parameters:,}"
                )
                self.planned_parameters = shape.parameters
            if not differences:
                return
            job = self.job
            teacher = find_teacher(job)
            memory = estimate_memory(
                job,
                shape or find_model(job.model, job.revision, job.trust_remote_code),
                machine_for(job),
                teacher,
            )
        except InputError as error:
            self.say(
                f"the script differs from the plan ({'; '.join(differences)}), and cannot be estimated again: {error}"
            )
            return
        verdict = (
            f"the script differs from the plan: {'; '.join(differences)}. It needs "
            f"{gib(memory.required_bytes)} of {gib(memory.capacity_bytes)}"
        )
        if memory.fits:
            self.say(f"{verdict}, which still fits.")
        elif may_stop and not self.ignore_fit:
            self.stop(
                f"{verdict} and {gib(memory.host_bytes)} on the host, which does not fit. Plan again "
                "with these values, or pass --ignore-fit.",
                1,
            )
        else:
            self.say(f"{verdict}, and may run out of memory.")

    def _shape(self) -> ModelShape | None:
        """The loaded model's own shape, where that needs no tracing."""
        config = self.model_config
        if config is None or known_shape("the model", config) is None:
            return None
        return shape_from_config("the model", config, "the loaded model")
