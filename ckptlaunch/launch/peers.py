"""What the nodes tell each other over torchrun's store: their plans before a launch, and how it ended."""

import contextlib
import json
import socket
import time
from collections.abc import Callable, Mapping
from typing import Any

from ckptlaunch.job.schema import spelled
from ckptlaunch.launch.nodes import Node

_SILENT_SECONDS = 60  # after which a node that has not reported is taken to be lost
_PARTING_SECONDS = 10  # that the main node keeps the store up for the others to read


class NodesDisagreeError(Exception):
    """The nodes cannot train together. The message says why."""


def _wait(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return met


def wait_for_main_node(node: Node) -> None:
    def answers() -> bool:
        with contextlib.suppress(OSError), socket.create_connection((node.address, node.port), timeout=5):
            return True
        return False

    if not _wait(answers, node.timeout):
        raise NodesDisagreeError(f"Node 0 did not answer at {node.address}:{node.port} in {node.timeout} s.")


class Peers:
    def __init__(self, store: Any, node: Node) -> None:
        self.store, self.node = store, node

    def _put(self, key: str, value: Any) -> None:
        self.store.set(f"ckptlaunch/{key}", json.dumps(value))

    def _get(self, key: str) -> Any:
        key = f"ckptlaunch/{key}"
        return json.loads(self.store.get(key)) if self.store.check([key]) else None

    def _count(self, key: str, more: int = 0) -> int:
        return int(self.store.add(f"ckptlaunch/{key}", more))

    def _part(self, key: str, nodes: int) -> None:
        self._count(key, 1)
        if self.node.rank == 0:
            _wait(lambda: self._count(key) >= nodes, _PARTING_SECONDS)

    def agree(self, terms: Mapping[str, Any], checkpoints: Any) -> Any:
        """Returns the main node's checkpoints, so that all resume from the same one."""
        try:
            arrival = self._count("arrived", 1)
            self._put(f"terms/{arrival}", [self.node.rank, terms])
            if self.node.rank == 0:
                self._put("verdict", {"problem": self._problem(terms), "checkpoints": checkpoints})
            _wait(lambda: self._get("verdict") is not None, 2 * self.node.timeout)
            verdict = self._get("verdict")
            if verdict and verdict["problem"]:
                self._part("refused", max(self.node.total, self._count("arrived")))
                raise NodesDisagreeError(verdict["problem"])
        except RuntimeError:
            raise NodesDisagreeError("Node 0 left before the nodes had compared their plans.") from None
        if verdict is None or arrival > self.node.total:
            raise NodesDisagreeError(f"Port {self.node.port} of {self.node.address} belongs to another run.")
        return verdict["checkpoints"]

    def _problem(self, own: Mapping[str, Any]) -> str | None:
        joined: set[int] = set()
        deadline = time.monotonic() + self.node.timeout
        while len(joined) < self.node.total:
            key = f"terms/{len(joined) + 1}"
            if not _wait(lambda: self._get(key) is not None, deadline - time.monotonic()):  # noqa: B023
                missing = ", ".join(str(rank) for rank in range(self.node.total) if rank not in joined)
                return f"Node {missing} did not join in {self.node.timeout} s."
            rank, terms = self._get(key)
            differences = [
                f"{name} is {spelled(own.get(name))} on node 0 and {spelled(terms.get(name))} on node {rank}"
                for name in {**own, **terms}
                if own.get(name) != terms.get(name)
            ]
            if differences:
                return f"The nodes disagree about the plan: {'; '.join(differences)}."
            if rank in joined:
                return f"Two nodes have the rank {rank}."
            joined.add(rank)
        return None

    def another_has_failed(self) -> bool:
        """Asking also shows that this node is alive."""
        try:
            self._count(f"alive/{self.node.rank}", 1)
            return self._count("failed") > 0
        except RuntimeError:  # the store went with the main node
            return True

    def exchange(self, report: dict[str, Any]) -> list[dict[str, Any]]:
        """Every node's report, so that each comes to the same diagnosis and the same retry."""
        reports = {self.node.rank: report}
        with contextlib.suppress(RuntimeError):
            self._put(f"report/{self.node.rank}", report)
            self._count("failed", int(report["exit_code"] != 0))
            for rank in range(self.node.total):
                if found := self._report_of(rank):
                    reports[rank] = found
            self._part("finished", len(reports))
        lost = {"exit_code": 1, "lost": True, "ranks": []}
        return [reports.get(rank, {"node": rank, **lost}) for rank in range(self.node.total)]

    def _report_of(self, rank: int) -> Any:
        """Waits for as long as that node is alive: its script may have much to do after ours has finished."""
        beats = -1
        while beats != (beats := self._count(f"alive/{rank}")):
            if _wait(lambda: self._get(f"report/{rank}") is not None, _SILENT_SECONDS):
                break
        return self._get(f"report/{rank}")
