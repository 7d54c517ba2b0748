"""From the nodes' reports to the first failure, its cause and the next step."""

import signal
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ckptlaunch.launch import causes
from ckptlaunch.launch.causes import Cause
from ckptlaunch.launch.guardian import shell_exit_code
from ckptlaunch.planning.replanning import Findings

_LINES_BEFORE_AN_EXIT = 20  # further back, an error is probably one that the script caught and lived with
_LINES_OF_AN_ERROR = 8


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
        """The job's keys that the ranks found to differ from the plan. Of their lengths, the longest counts."""
        found = [rank["in_force"] for rank in self.ranks if "in_force" in rank]
        found.sort(key=lambda keys: keys.get("seq_len", 0))
        return {key: value for keys in found for key, value in keys.items()}

    @property
    def findings(self) -> Findings:
        ranks = self.ranks
        return Findings(
            in_force=self.in_force,
            own_split_stood=any(rank.get("own_split_stood") for rank in ranks),
            not_understood=[name for rank in ranks for name in rank.get("not_understood", ())],
            model_config=next(filter(None, (rank.get("model_config") for rank in ranks)), None),
        )

    @property
    def needs_new_plan(self) -> bool:
        """Whether a rank stopped before step 1, for a plan that allows for what it found."""
        return any(rank.get("needs_new_plan") for rank in self.ranks)


class Diagnosis(NamedTuple):
    """Why a run ended early, as its record gives it."""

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
    """One rank's bad end."""

    rank: int
    node: int
    returncode: int
    ended: float
    facts: dict[str, Any]  # what the rank itself recorded

    @property
    def is_a_consequence(self) -> bool:
        """Whether the rank failed only because another had."""
        return _shows_a_lost_peer(self.facts.get("errors", ()))


def _diagnosis(cause: Cause, exit_code: int, summary: str, **details: Any) -> Diagnosis:
    return Diagnosis(
        cause=cause.name,
        exit_code=exit_code,
        summary=summary,
        explanation=cause.explanation,
        next_step=cause.next_step,
        **details,
    )


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def diagnose(ending: Ending) -> Diagnosis | None:
    """Finds why a launch ended. Returns None if it finished its work."""
    if stop := _requested_stop(ending):
        return stop
    if ending.returncode == 0 and not any(report.get("exit_code") for report in ending.reports):
        return None
    for report in ending.reports:
        if disagreement := report.get("disagreement"):
            return _diagnosis(causes.NODES, 2, disagreement)

    first = min(
        _failures(ending.reports), key=lambda failure: (failure.is_a_consequence, failure.ended), default=None
    )
    gone = _nodes_that_left(ending)
    if gone and (first is None or first.is_a_consequence or first.node in gone):
        return _diagnosis(causes.LOST_NODE, 1, f"Node {gone[0]} left the run.", node=gone[0])
    if first is not None:
        return _diagnose_rank(first, ending)
    return _diagnose_launcher(ending)


def _requested_stop(ending: Ending) -> Diagnosis | None:
    """Describes a launch that ended because ckptlaunch got a signal."""
    ranks = ending.ranks
    if ranks and all(rank.get("saved_and_stopped") for rank in ranks):
        number = ending.asked_to_save_by or signal.SIGUSR1
        cause = causes.PREEMPTED
        summary = f"Stopped by {_signal_name(number)}, after saving {ranks[0]['saved_and_stopped']}."
    elif ending.stopped_by:
        number = ending.stopped_by
        cause = causes.INTERRUPTED
        summary = f"Stopped by {_signal_name(number)}."
    else:
        return None
    return _diagnosis(cause, shell_exit_code(-number), summary, signal=_signal_name(number))


def _nodes_that_left(ending: Ending) -> list[int]:
    """The other nodes that fell silent, or whose launcher was ended by a signal."""
    others = [report for report in ending.reports if report["node"] != ending.node]
    return [report["node"] for report in others if report.get("lost") or report["exit_code"] > 128]


def _failures(reports: list[dict[str, Any]]) -> Iterator[_Failure]:
    for report in reports:
        node = report["node"]
        facts_by_rank = {facts["rank"]: facts for facts in report["ranks"]}
        for rank, facts in facts_by_rank.items():
            if facts.get("exit_code"):
                yield _Failure(
                    rank=rank, node=node, returncode=facts["exit_code"], ended=facts["ended"], facts=facts
                )
        # A rank that is killed, or leaves through os._exit, records nothing: only the launcher sees it go.
        if died := report.get("died"):
            facts = facts_by_rank.get(died["rank"], {})
            if not facts.get("exit_code"):
                yield _Failure(
                    rank=died["rank"],
                    node=node,
                    returncode=died["returncode"],
                    ended=died["ended"],
                    facts=facts,
                )


def _diagnose_launcher(ending: Ending) -> Diagnosis:
    """Describes a launch that failed though no rank did."""
    exit_code = shell_exit_code(ending.returncode) or 1
    last_lines = ending.last_errors[-_LINES_BEFORE_AN_EXIT:]
    line = None
    if exit_code == shell_exit_code(-signal.SIGKILL):
        cause = _killed(ending.oom_kills)
    elif recognised := causes.recognise(last_lines):
        cause, line = recognised
    else:
        cause = causes.LAUNCHER
        line = last_lines[-1] if last_lines else None
    return _diagnosis(cause, exit_code, f"The launcher ended with exit code {exit_code}.", error=line)


def _diagnose_rank(failure: _Failure, ending: Ending) -> Diagnosis:
    cause, line = _cause_of(failure, ending)
    killed_by = _signal_name(-failure.returncode) if failure.returncode < 0 else None
    summary = f"Rank {failure.rank}"
    if len(ending.reports) > 1:
        summary += f" on node {failure.node}"
    summary += f" was killed by {killed_by}" if killed_by else f" exited with code {failure.returncode}"
    if len(ending.ranks) > 1:
        summary += ", the first to fail"
    recorded_its_end = "ended" in failure.facts  # if not, the phase that it last wrote may be long over
    return _diagnosis(
        cause,
        shell_exit_code(failure.returncode),
        f"{summary}.",
        error=line.strip() if line else None,
        rank=failure.rank,
        node=failure.node,
        signal=killed_by,
        phase=failure.facts.get("phase") if recorded_its_end else None,
    )


def _cause_of(failure: _Failure, ending: Ending) -> tuple[Cause, str | None]:
    """Finds why a rank failed, and the words that show it."""
    facts = failure.facts
    is_on_this_node = failure.node == ending.node
    output = ending.last_errors if is_on_this_node else ()
    if errors := facts.get("errors"):
        if recognised := causes.recognise(errors):
            return recognised
        cause = causes.SCRIPT_ERROR
        if facts.get("where"):
            cause = cause._replace(explanation=f"The script raised it at {facts['where']}.")
        return cause, "\n".join(errors[0].splitlines()[:_LINES_OF_AN_ERROR])
    if facts.get("stopped_by_plan"):
        our_messages = (line.partition("ckptlaunch: ")[2] for line in reversed(output))
        return causes.PLAN, next(filter(None, our_messages), None)
    if failure.returncode == -signal.SIGKILL:
        return _killed(ending.oom_kills if is_on_this_node else None), None
    if failure.returncode < 0:
        return causes.recognise(output) or (causes.CRASH, None)
    # What the other ranks say as they lose this one is no cause.
    last_lines = [line for line in output[-_LINES_BEFORE_AN_EXIT:] if not _shows_a_lost_peer([line])]
    return causes.recognise(last_lines) or (causes.SCRIPT_ERROR, None)


def _shows_a_lost_peer(texts: Sequence[str]) -> bool:
    recognised = causes.recognise(texts)
    return recognised is not None and recognised[0] is causes.LOST_PEER


def _killed(oom_kills: int | None) -> Cause:
    """Explains a SIGKILL, which leaves no word of its sender.

    The kernel counts the kills of its own OOM killer. One in user space is not counted.
    """
    explanation = (
        "The host ran out of memory, and the kernel's OOM killer ended it."
        if oom_kills
        else "That is usually an OOM killer, when the host or the job's limit runs out of memory, though no such "
        "kill was counted here. It may also have been killed by hand."
    )
    return causes.HOST_OOM._replace(explanation=explanation)
