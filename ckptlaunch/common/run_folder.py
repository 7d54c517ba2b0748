"""The files through which a run's supervisor, launcher and ranks speak to each other."""

import contextlib
from pathlib import Path
from typing import Any

from ckptlaunch.common.mappings import section
from ckptlaunch.common.own_files import (
    OwnFile,
    is_checkpoint_list,
    is_findings_list,
    is_record,
    is_retry_list,
    is_the_users_log,
    read_json,
)

FIXED_BY_A_CHECKPOINT = ("model", "mode", "strategy", "gpus", "global_batch", "optimizer")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.log = path / "run.log"
        self.record = OwnFile(path / "record.json", is_record)
        # The last complete one of each Trainer.train call.
        self.checkpoints = OwnFile(path / "checkpoints.json", is_checkpoint_list)
        self.retries = OwnFile(path / "retries.json", is_retry_list)
        self.findings = OwnFile(path / "findings.json", is_findings_list)  # what led to a new plan
        self.heartbeat = path / ".ckptlaunch" / "alive"  # touched for as long as the run lasts
        # The rest lasts for one launch.
        self._scratch = path / ".ckptlaunch" / "ranks"
        self.node_settings = self._scratch / "node.json"  # to the launcher
        self.reports = self._scratch / "reports.json"  # from the launcher, for every node
        self.stop_request = self._scratch / "stop"  # asks a Trainer to save and stop

    def rank_file(self, number: int) -> Path:
        return self._scratch / f"rank-{number}.json"

    def _rank_files(self) -> list[Path]:
        return list(self._scratch.glob("rank-*.json"))

    def ranks(self) -> list[dict[str, Any]]:
        """What this node's ranks have observed so far."""
        return [facts for facts in map(read_json, self._rank_files()) if facts]

    def fixed_keys(self) -> dict[str, Any]:
        """What plan.json now says of the keys that a checkpoint fixes."""
        plan = read_json(self.path / "plan.json")
        job = section(plan, "job") if isinstance(plan, dict) else {}
        return {key: job[key] for key in FIXED_BY_A_CHECKPOINT if key in job}

    def users_files(self) -> list[Path]:
        """What stands where a run would write, and was not written by one."""
        files = (self.record, self.checkpoints, self.retries, self.findings)
        paths = [file.path for file in files if file.is_the_users()]
        return [self.log, *paths] if is_the_users_log(self.log) else paths

    def clear_launch(self) -> None:
        """Deletes the files of one launch, each by its name."""
        for path in (self.node_settings, self.reports, self.stop_request, *self._rank_files()):
            with contextlib.suppress(OSError):
                path.unlink()
        with contextlib.suppress(OSError):
            self._scratch.rmdir()
