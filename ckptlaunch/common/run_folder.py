"""The files through which a run's supervisor, launcher and ranks speak to each other."""

import contextlib
import json
from pathlib import Path
from typing import Any

from ckptlaunch.common.writing import write_report


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.log = path / "run.log"
        self.record = path / "record.json"
        self.checkpoints = path / "checkpoints.json"  # the last complete one of each Trainer.train call
        self.retries = path / "retries.json"
        self.findings = path / "findings.json"  # what the ranks found that led to a new plan
        # The rest lasts for one launch.
        self.scratch = path / "ranks"
        self.node_settings = self.scratch / "node.json"  # to the launcher
        self.reports = self.scratch / "reports.json"  # from the launcher, for every node
        self.stop_request = self.scratch / "stop"  # asks a Trainer to save and stop

    def rank_file(self, number: int) -> Path:
        return self.scratch / f"rank-{number}.json"

    def ranks(self) -> list[dict[str, Any]]:
        """What this node's ranks have observed so far."""
        observed = (read_json(path) for path in self.scratch.glob("rank-*.json"))
        return [facts for facts in observed if facts]


def read_json(path: Path) -> Any:
    """A file's value, or None if it is missing or cut short."""
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return None


def write_json(path: Path, value: Any) -> bool:
    """Writes a file, and returns whether it could. Bookkeeping on a full disk must not hide the run's own error."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        write_report(path, value)
        return True
    return False
