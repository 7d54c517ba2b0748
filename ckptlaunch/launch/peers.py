"""What the nodes tell each other over torchrun's store: their plans before a launch, and how it ended."""

import contextlib
import json
import socket
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ckptlaunch.job.schema import spelled
from ckptlaunch.launch.nodes import Node

_SILENT_SECONDS = 60  # after which a node that has not reported is taken to be lost
_PARTING_SECONDS = 10  # that the main node keeps the store up for the others to read


class NodesDisagreeError(Exception):
    """The nodes cannot train together. The message says why."""


class Agreement(NamedTuple):
    checkpoints: Any  # the main node's, so that all resume from the same one
    all_have_hub_kernels: bool


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    """Returns whether the condition came true in time."""
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return met


def wait_for_main_node(node: Node) -> None:
    def answers() -> bool:
        with contextlib.suppress(OSError), socket.create_connection((node.address, node.port), timeout=5):
            return True
        return False

    if not _wait_until(answers, node.timeout):
        raise NodesDisagreeError(f"Node 0 did not answer at {node.address}:{node.port} in {node.timeout} s.")


class Peers:
    """This node's side of the exchange. The main node, of rank 0, holds the store."""

    def __init__(self, store: Any, node: Node) -> None:
        self.store = store
        self.node = node

    def _put(self, key: str, value: Any) -> None:
        self.store.set(f"ckptlaunch/{key}", json.dumps(value))

    def _get(self, key: str) -> Any:
        key = f"ckptlaunch/{key}"
        return json.loads(self.store.get(key)) if self.store.check([key]) else None

    def _wait_for(self, key: str, seconds: float) -> Any:
        """Returns a value once it is there, or None if it does not come in time."""
        _wait_until(lambda: self._get(key) is not None, seconds)
        return self._get(key)

    def _count(self, key: str) -> int:
        return int(self.store.add(f"ckptlaunch/{key}", 0))

    def _count_up(self, key: str) -> int:
        return int(self.store.add(f"ckptlaunch/{key}", 1))

    def _leave(self, key: str, nodes: int) -> None:
        """Says that this node is done with the store. The main node keeps it up until that many have said so."""
        self._count_up(key)
        if self.node.rank == 0:
            _wait_until(lambda: self._count(key) >= nodes, _PARTING_SECONDS)

    def agree(self, settings: Mapping[str, Any], checkpoints: Any, *, has_hub_kernels: bool) -> Agreement:
        """Checks that every node has come with the same settings, or raises NodesDisagreeError."""
        try:
            if not has_hub_kernels:
                self._count_up("without hub kernels")
            arrival = self._count_up("arrived")
            self._put(f"settings/{arrival}", [self.node.rank, settings])
            if self.node.rank == 0:
                self._put("verdict", {"problem": self._find_problem(settings), "checkpoints": checkpoints})
            verdict = self._wait_for("verdict", 2 * self.node.timeout)
            if verdict and verdict["problem"]:
                self._leave("refused", max(self.node.total, self._count("arrived")))
                raise NodesDisagreeError(verdict["problem"])
            all_have_hub_kernels = self._count("without hub kernels") == 0
        except RuntimeError:
            raise NodesDisagreeError("Node 0 left before the nodes had compared their plans.") from None
        if verdict is None or arrival > self.node.total:
            raise NodesDisagreeError(f"Port {self.node.port} of {self.node.address} belongs to another run.")
        return Agreement(verdict["checkpoints"], all_have_hub_kernels)

    def _find_problem(self, own: Mapping[str, Any]) -> str | None:
        """Compares each node's settings with this one's as they arrive, and says what is wrong, if anything."""
        joined: set[int] = set()
        deadline = time.monotonic() + self.node.timeout
        while len(joined) < self.node.total:
            arrived = self._wait_for(f"settings/{len(joined) + 1}", deadline - time.monotonic())
            if arrived is None:
                missing = ", ".join(str(rank) for rank in range(self.node.total) if rank not in joined)
                return f"Node {missing} did not join in {self.node.timeout} s."
            rank, theirs = arrived
            differences = [
                f"{name} is {spelled(own.get(name))} on node 0 and {spelled(theirs.get(name))} on node {rank}"
                for name in {**own, **theirs}
                if own.get(name) != theirs.get(name)
            ]
            if differences:
                return f"The nodes disagree about the plan: {'; '.join(differences)}."
            if rank in joined:
                return f"Two nodes have the rank {rank}."
            joined.add(rank)
        return None

    def another_has_failed(self) -> bool:
        """Whether any node has reported a failure. Asking also shows that this node is alive."""
        try:
            self._count_up(f"alive/{self.node.rank}")
            return self._count("failed") > 0
        except RuntimeError:  # the store went with the main node
            return True

    def exchange(self, report: dict[str, Any]) -> list[dict[str, Any]]:
        """Returns every node's report, so that each comes to the same diagnosis and the same retry."""
        reports = {self.node.rank: report}
        with contextlib.suppress(RuntimeError):
            self._put(f"report/{self.node.rank}", report)
            if report["exit_code"] != 0:
                self._count_up("failed")
            for rank in range(self.node.total):
                if found := self._report_of(rank):
                    reports[rank] = found
            self._leave("finished", len(reports))
        lost = {"exit_code": 1, "lost": True, "ranks": []}
        return [reports.get(rank, {"node": rank, **lost}) for rank in range(self.node.total)]

    def _report_of(self, rank: int) -> Any:
        """Waits for a node's report for as long as it is alive: its script may have much left to do after ours."""
        heartbeats = self._count(f"alive/{rank}")
        while (report := self._wait_for(f"report/{rank}", _SILENT_SECONDS)) is None:
            before = heartbeats
            heartbeats = self._count(f"alive/{rank}")
            if heartbeats == before:
                return self._get(f"report/{rank}")
        return report
