"""One node's run, from its folder to its record: launch, diagnose, and launch again when that can help."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.own_files import read_json, write_json
from ckptlaunch.common.run_folder import FIXED_BY_A_CHECKPOINT, RunFolder
from ckptlaunch.estimate.phases import GENERATING_PHASES
from ckptlaunch.hardware.detect import oom_kills
from ckptlaunch.job.schema import change_flags, spelled
from ckptlaunch.launch.causes import GPU_OOM, PLAN
from ckptlaunch.launch.command import agent_command, command_line, launch_arguments, launch_variables
from ckptlaunch.launch.diagnosis import Diagnosis, Ending, diagnose
from ckptlaunch.launch.folder import (
    refuse_edited_files,
    refuse_users_files,
    replace_plan,
    write_folder,
    writing_to,
)
from ckptlaunch.launch.folder_lock import claimed
from ckptlaunch.launch.nodes import Node, shared_settings
from ckptlaunch.launch.output import Log
from ckptlaunch.launch.process import Supervisor
from ckptlaunch.launch.record import make_record
from ckptlaunch.libraries.script import Script
from ckptlaunch.planning.leaner import (
    is_pinned_whole,
    leaner_evaluation,
    leaner_generation,
    leaner_training,
    made_leaner,
)
from ckptlaunch.planning.plan import Plan, job_as_stored
from ckptlaunch.planning.replanning import Findings, as_found, plan_again
from ckptlaunch.planning.request import Request
from ckptlaunch.render.environment import hub_kernels_off
from ckptlaunch.render.plan_files import render_files
from ckptlaunch.spec.job_keys import DERIVED_KEYS

_STEPS_WORTH_REPEATING = 10  # where a retry may start from the beginning, or was not asked for
_MOST_NEW_PLANS = 2  # a precision shows before the model is loaded, and all else after


@dataclass(kw_only=True)
class Run:
    request: Request
    plan: Plan
    script: Script
    words: list[str]  # the script's command line
    node: Node
    out: Path
    overwrite: bool = False
    ignore_fit: bool = False
    resume: bool = False
    retries: int | None = None  # None allows one, early on, which keeps the user's pins

    def __post_init__(self) -> None:
        # The nodes may or may not share a file system, so each keeps to a folder of its own.
        is_main_node = self.node.rank == 0
        self.folder = RunFolder(self.out if is_main_node else self.out / f"node-{self.node.rank}")
        self.retried: list[dict[str, Any]] = []
        self.found: list[dict[str, Any]] = []  # each led to a new plan
        self._use(self.plan)

    def _use(self, plan: Plan) -> None:
        self.plan = plan
        spec = plan.spec
        self.variables = {name: value for name, (value, _) in launch_variables(spec, self.node).items()}
        self.arguments = launch_arguments(spec, self.folder.path, self.node, self.words, self.ignore_fit)

    @property
    def command_line(self) -> str:
        return command_line(self.variables, self.arguments)

    def write_files(self) -> None:
        write_folder(self.folder.path, render_files(self.plan), self.overwrite)

    def _replace_plan(self) -> None:
        """Writes the files into the folder that this run has claimed."""
        with writing_to(self.folder.path):
            replace_plan(self.folder.path, render_files(self.plan), self.overwrite)

    def carry_out(self, say: Callable[[str], None]) -> dict[str, Any]:
        """Launches, retries as allowed, and returns the record."""
        with self._claim_folder() as log:
            self._take_up_earlier_run(say)
            supervisor = Supervisor(self.folder, log, save_on_sigterm=self.resume)
            with supervisor.catching_signals():
                ending, diagnosis = self._launch_with_retries(supervisor, say)
                if diagnosis:
                    parts = (diagnosis.summary, diagnosis.error, diagnosis.explanation, diagnosis.next_step)
                    log.write("\n".join(filter(None, parts)) + "\n")
                return self._write_record(make_record(self.plan, ending.ranks, diagnosis, self.retried), say)

    def _launch_with_retries(
        self, supervisor: Supervisor, say: Callable[[str], None]
    ) -> tuple[Ending, Diagnosis | None]:
        """Launches, and again with a leaner plan each time that a GPU runs out of memory. Returns the last ending."""
        allowed = self.retries
        if allowed is None:
            allowed = 0 if is_pinned_whole(self.plan) else 1
        retries_left = allowed
        while True:
            ending = self._launch(supervisor)
            diagnosis = diagnose(ending)
            if diagnosis and diagnosis.cause == PLAN.name and ending.needs_new_plan:
                obstacle = self._plan_again(ending, supervisor.log, say)
                if obstacle is None:
                    continue
                diagnosis = diagnosis._replace(next_step=obstacle)
            with contextlib.suppress(InputError):  # what cannot be estimated is recorded as planned
                self.plan = as_found(self.plan, ending.findings)
            if diagnosis is None or diagnosis.cause != GPU_OOM.name or not allowed:
                return ending, diagnosis
            if obstacle := self._make_leaner(diagnosis, ending, retries_left):
                return ending, diagnosis._replace(next_step=f"Not retried: {obstacle}.")
            retries_left -= 1
            change = _described(self.retried[-1])
            message = f"{diagnosis.summary} {diagnosis.explanation} Trying again with {change}."
            supervisor.log.write(message + "\n")
            say(message)

    def _plan_again(self, ending: Ending, log: Log, say: Callable[[str], None]) -> str | None:
        """Takes up a plan for what the ranks found. Returns what the user can do instead, if there is none.

        Every node has every rank's report, so all come to the same plan.
        """
        findings = ending.findings
        if ending.asked_to_save_by or len(self.found) >= _MOST_NEW_PLANS:
            return "Describe the job with these values, or pass --ignore-fit."
        kept = FIXED_BY_A_CHECKPOINT if self.folder.checkpoints.read() else ()
        try:
            plan = plan_again(self.plan, findings, self.request, kept)
        except InputError as error:
            return f"It cannot be planned again: {error}"
        if plan.fits is False and not self.ignore_fit:
            return _what_would_help(plan, findings)
        before, after = self.plan.job.to_dict(), plan.job.to_dict()
        changed = {key: after[key] for key in after if after[key] != before[key] and key not in DERIVED_KEYS}
        changes = _described({"before": before, "change": changed}) or "the loaded model"
        message = f"Planned again for what the ranks found, and launching with {changes}."
        log.write(message + "\n")
        say(message)
        self.found.append({"job": _fixed_keys(self.plan), "kept": kept, "findings": findings._asdict()})
        self.folder.findings.write(self.found)
        self._use(plan)
        return None

    @contextlib.contextmanager
    def _claim_folder(self) -> Iterator[Log]:
        """Locks the folder against other commands, and yields its log. A refusal leaves it as it was."""
        folder = self.folder
        with contextlib.ExitStack() as claim:
            with writing_to(folder.path):
                refuse_users_files(folder)
                if not self.overwrite:
                    refuse_edited_files(folder.path, render_files(self.plan))
                log = claim.enter_context(claimed(folder))
            yield Log(log)

    def _take_up_earlier_run(self, say: Callable[[str], None]) -> None:
        """Goes on from what an earlier run left in the folder, or without --resume clears it away."""
        folder = self.folder
        if self.resume:
            self._keep_earlier_findings(say)
            self._refuse_another_job()
        self._replace_plan()
        if self.resume:
            self._keep_earlier_retries(say)
        else:
            folder.checkpoints.remove()
            folder.retries.remove()
            folder.findings.remove()
        folder.record.remove()

    def _refuse_another_job(self) -> None:
        """Raises InputError if the folder's checkpoints are of a job that this one cannot go on from."""
        noted = list((self.folder.checkpoints.read() or {}).values())
        if not noted:
            return
        then = noted[-1].get("job") or self.folder.fixed_keys()  # release 0.1.0 noted no job
        now = job_as_stored(self.plan.spec)
        for key in FIXED_BY_A_CHECKPOINT:
            # After a retry the stored job holds what the ranks found, where this plan may only assume.
            assumed = self.folder.retries.read() and self.plan.origins[key].is_assumed
            if now[key] != then.get(key, now[key]) and not assumed:
                raise InputError(
                    f"The run in {self.out} has {key} {then[key]}, and this one {now[key]}, so it cannot be "
                    "resumed. Use the same value, or another --out."
                )

    def _keep_earlier_findings(self, say: Callable[[str], None]) -> None:
        """Comes to the plan under which the folder's checkpoints were written. With none, the ranks look afresh."""
        if not self.folder.checkpoints.read():
            self.folder.findings.remove()
        for earlier in self.folder.findings.read() or ():
            if earlier["job"] == _fixed_keys(self.plan):
                self._use(
                    plan_again(self.plan, Findings(**earlier["findings"]), self.request, earlier["kept"])
                )
                self.found.append(earlier)
        if self.found:
            say("Keeping the plan that was made for what the ranks found earlier.")

    def _keep_earlier_retries(self, say: Callable[[str], None]) -> None:
        self.retried = self.folder.retries.read() or []
        for retry in self.retried:
            started_from_this_plan = retry["before"].items() <= self.plan.job.to_dict().items()
            if started_from_this_plan:
                self.plan = made_leaner(self.plan, retry["change"])
                say(f"Keeping the leaner plan of an earlier retry: {_described(retry)}.")

    def _launch(self, supervisor: Supervisor) -> Ending:
        folder = self.folder
        self._replace_plan()
        folder.clear_launch()
        spec = self.plan.spec
        switches = hub_kernels_off(spec) if spec.training.kernels == "hub" else {}
        settings = {
            "node": self.node._asdict(),
            "shared": shared_settings(self.plan, self.script),
            "hub_kernels_off": {name: value for name, (value, _) in switches.items()},
        }
        if not write_json(folder.node_settings, settings):
            raise InputError(f"Cannot write to {folder.path}. Make room, or choose another --out.")
        supervisor.log.write(self.command_line + "\n")
        kills_before = oom_kills() or 0
        returncode = supervisor.run(agent_command(folder.path, self.arguments), self.variables)
        reports = read_json(folder.reports) or [{"node": self.node.rank, "ranks": folder.ranks()}]
        folder.clear_launch()
        return Ending(
            node=self.node.rank,
            reports=reports,
            returncode=returncode,
            last_errors=list(supervisor.log.last_errors),
            stopped_by=supervisor.stopped_by,
            asked_to_save_by=supervisor.asked_to_save_by,
            oom_kills=(oom_kills() or 0) - kills_before,
        )

    def _make_leaner(self, diagnosis: Diagnosis, ending: Ending, retries_left: int) -> str | None:
        """Makes the plan leaner for another attempt. Returns what stands in the way, if anything does."""
        plan = self.plan
        steps = max((rank.get("steps", 0) for rank in ending.ranks), default=0)
        smaller = "Use more GPUs, a shorter --seq-len, or a lower --gpu-memory so that the plan shards or offloads more"
        is_unasked = self.retries is None
        if is_unasked and (not retries_left or steps > _STEPS_WORTH_REPEATING):
            return (
                f"without --retries, a run is retried only once, and only in its first {_STEPS_WORTH_REPEATING} "
                "steps. Add --retries 2 to go on with a leaner plan"
            )
        if not retries_left:
            return f"all {self.retries} retries are used. {smaller}"
        if ending.asked_to_save_by:
            return "the run had been asked to stop. Go on with --resume"
        if plan.estimate is None:
            return "with no estimate of this model, no plan is known to be leaner. Lower its batch"
        if diagnosis.phase not in ("training", "evaluation", *GENERATING_PHASES):
            return (
                f"it happened outside training and evaluation, where a leaner step would not help. {smaller}"
            )
        if plan.spec.training.is_own_loop and steps > _STEPS_WORTH_REPEATING:
            return (
                f"a hand-written loop cannot be resumed, and this one had made {steps} steps. Lower its batch"
            )
        if diagnosis.phase == "evaluation":
            change = leaner_evaluation(plan, keeps_pins=is_unasked)
        elif diagnosis.phase in GENERATING_PHASES:
            change = leaner_generation(plan, plan.estimate.shapes, diagnosis.phase, keeps_pins=is_unasked)
            if not change and diagnosis.phase != "log_probabilities":
                return (
                    "it happened while all the completions of a generation were held at once, where a smaller "
                    "micro-batch would not help. Lower --generation-batch or --completion-len, or use more GPUs"
                )
        else:
            change = leaner_training(plan, plan.estimate.shapes, keeps_pins=is_unasked)
        if not change and is_unasked:
            return (
                f"no leaner plan keeps this strategy and your pins. --retries lets the pins change. {smaller}"
            )
        if not change:
            return f"no leaner plan keeps this strategy and global batch. {smaller}"
        before = {key: plan.job.to_dict()[key] for key in change}
        self.retried.append({"error": diagnosis.error, "before": before, "change": change})
        self.folder.retries.write(self.retried)
        self.plan = made_leaner(plan, change)
        return None

    def _write_record(self, record: dict[str, Any], say: Callable[[str], None]) -> dict[str, Any]:
        if not self.folder.record.write(record):
            why = "it is not ckptlaunch's" if self.folder.record.is_the_users() else "the disk may be full"
            say(f"{self.folder.record.path} could not be written: {why}.")
        top = RunFolder(self.out)
        if not top.log.exists():  # the main node writes to some other disk
            top.record.write(record)
        return record


def _fixed_keys(plan: Plan) -> dict[str, Any]:
    job = job_as_stored(plan.spec)
    return {key: job[key] for key in FIXED_BY_A_CHECKPOINT}


def _what_would_help(plan: Plan, findings: Findings) -> str:
    """For a job that no layout fits."""
    ideas = []
    for suggestion in plan.suggestions:
        flags = " ".join(change_flags(suggestion.change))
        splits_anew = findings.own_split_stood and "micro_batch" in suggestion.change
        may_change = suggestion.changes_training or splits_anew
        ideas.append(f"{flags} (which may change the result)" if may_change else flags)
    advice = "No other plan fits either."
    if ideas:
        advice += f" One of these would: {'; '.join(ideas)}."
    if findings.own_split_stood and plan.spec.layout.micro_batch > 1:
        advice += " A smaller batch in the script needs less."
    return f"{advice} Or pass --ignore-fit."


def _described(retry: dict[str, Any]) -> str:
    return ", ".join(
        f"{key} {spelled(retry['before'][key])} → {spelled(new)}" for key, new in retry["change"].items()
    )
