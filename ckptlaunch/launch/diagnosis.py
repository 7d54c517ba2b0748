"""From the nodes' reports to the first failure, its cause and the next step."""

import signal
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ckptlaunch.launch import causes
from ckptlaunch.launch.causes import Cause

_LINES_BEFORE_AN_EXIT = 20  # further back, an error is probably one that the script caught and lived with


class Ending(NamedTuple):
    """All that is known when a launch is over."""

    node: int
    reports: list[dict[str, Any]]  # one for each node
    returncode: int  # the launcher's
    last_errors: Sequence[str] = ()  # lines of this node's stderr
    stopped_by: int | None = None
    asked_to_save_by: int | None = None
    oom_kills: int | None = None  # by the kernel, during the launch

    @property
    def ranks(self) -> list[dict[str, Any]]:
        return sorted((rank for report in self.reports for rank in report["ranks"]), key=lambda r: r["rank"])

    @property
    def in_force(self) -> dict[str, Any]:
        """The job's keys that the ranks found to differ from the plan."""
        return next((dict(rank["in_force"]) for rank in self.ranks if "in_force" in rank), {})


class Diagnosis(NamedTuple):
    cause: str
    exit_code: int
    summary: str
    explanation: str
    next_step: str
    error: str | None = None
    rank: int | None = None
    node: int | None = None
    signal: str | None = None
    phase: str | None = None


class _Failure(NamedTuple):
    rank: int
    node: int
    returncode: int
    ended: float
    facts: dict[str, Any]

    @property
    def is_a_consequence(self) -> bool:
        found = causes.recognise(self.facts.get("errors", ()))
        return found is not None and found[0] is causes.LOST_PEER


def _diagnosis(cause: Cause, exit_code: int, summary: str, **details: Any) -> Diagnosis:
    return Diagnosis(cause.name, exit_code, summary, cause.explanation, cause.next_step, **details)


def _name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def diagnose(ending: Ending) -> Diagnosis | None:
    """None for a run that finished."""
    ranks, reports = ending.ranks, ending.reports
    if ranks and all(rank.get("saved_and_stopped") for rank in ranks):
        number = ending.asked_to_save_by or signal.SIGUSR1
        summary = f"Stopped by {_name(number)}, after saving {ranks[0]['saved_and_stopped']}."
        return _diagnosis(causes.PREEMPTED, 128 + number, summary, signal=_name(number))
    if stop := ending.stopped_by:
        return _diagnosis(causes.INTERRUPTED, 128 + stop, f"Stopped by {_name(stop)}.", signal=_name(stop))
    if ending.returncode == 0 and not any(report.get("exit_code") for report in reports):
        return None
    if disagreement := next((report["disagreement"] for report in reports if "disagreement" in report), None):
        return _diagnosis(causes.NODES, 2, disagreement)
    first = min(
        _failures(reports), key=lambda failure: (failure.is_a_consequence, failure.ended), default=None
    )
    gone = [
        r["node"] for r in reports if r["node"] != ending.node and (r.get("lost") or r["exit_code"] > 128)
    ]
    if gone and (first is None or first.is_a_consequence or first.node in gone):
        return _diagnosis(causes.LOST_NODE, 1, f"Node {gone[0]} left the run.", node=gone[0])
    if first is not None:
        return _of_rank(first, ending)
    code = ending.returncode if ending.returncode >= 0 else 128 - ending.returncode
    last = ending.last_errors[-_LINES_BEFORE_AN_EXIT:]
    cause, line = causes.recognise(last) or (causes.LAUNCHER, last[-1] if last else None)
    if code == 128 + signal.SIGKILL:
        cause, line = _killed(ending.oom_kills), None
    return _diagnosis(cause, code or 1, f"The launcher ended with exit code {code or 1}.", error=line)


def _failures(reports: list[dict[str, Any]]) -> Iterator[_Failure]:
    for report in reports:
        by_rank = {facts["rank"]: facts for facts in report["ranks"]}
        for rank, facts in by_rank.items():
            if facts.get("exit_code"):
                yield _Failure(rank, report["node"], facts["exit_code"], facts["ended"], facts)
        # A rank that is killed, or leaves through os._exit, records nothing: only the launcher sees it go.
        if (died := report.get("died")) and not (facts := by_rank.get(died["rank"], {})).get("exit_code"):
            yield _Failure(died["rank"], report["node"], died["returncode"], died["ended"], facts)


def _of_rank(failure: _Failure, ending: Ending) -> Diagnosis:
    facts, code, is_here = failure.facts, failure.returncode, failure.node == ending.node
    output = ending.last_errors if is_here else ()
    line: str | None
    if errors := facts.get("errors"):
        cause, line = causes.recognise(errors) or (causes.SCRIPT_ERROR, "\n".join(errors[0].splitlines()[:8]))
        if cause is causes.SCRIPT_ERROR and facts.get("where"):
            cause = cause._replace(explanation=f"The script raised it at {facts['where']}.")
    elif facts.get("stopped_by_plan"):
        said = (text.partition("ckptlaunch: ")[2] for text in reversed(output))
        cause, line = causes.PLAN, next(filter(None, said), None)
    elif code == -signal.SIGKILL:
        cause, line = _killed(ending.oom_kills if is_here else None), None
    elif code < 0:
        cause, line = causes.recognise(output) or (causes.CRASH, None)
    else:
        # What the other ranks say as they lose this one is no cause.
        last = [
            text
            for text in output[-_LINES_BEFORE_AN_EXIT:]
            if causes.recognise([text]) != (causes.LOST_PEER, text)
        ]
        cause, line = causes.recognise(last) or (causes.SCRIPT_ERROR, None)
    who = f"Rank {failure.rank}" + (f" on node {failure.node}" if len(ending.reports) > 1 else "")
    how = f"was killed by {_name(-code)}" if code < 0 else f"exited with code {code}"
    return _diagnosis(
        cause,
        code if code > 0 else 128 - code,
        f"{who} {how}" + (", the first to fail." if len(ending.ranks) > 1 else "."),
        error=line and line.strip(),
        rank=failure.rank,
        node=failure.node,
        signal=_name(-code) if code < 0 else None,
        phase=facts.get("phase") if "ended" in facts else None,
    )


def _killed(oom_kills: int | None) -> Cause:
    """SIGKILL leaves no word of its sender. The kernel counts its own; a user-space OOM killer does not."""
    explanation = (
        "The host ran out of memory, and the kernel's OOM killer ended it."
        if oom_kills
        else "That is usually an OOM killer, when the host or the job's limit runs out of memory, though no such "
        "kill was counted here. It may also have been killed by hand."
    )
    return causes.HOST_OOM._replace(explanation=explanation)
