"""record.json: how a run ended, and what each rank observed."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from ckptlaunch.job.writing import write_atomically
from ckptlaunch.launch.process import Outcome

RECORD_FORMAT = 1
LOG = "run.log"
_RANK_KEYS = (
    *("rank", "strategy", "local_parameters", "micro_batch", "grad_accum"),
    *("checkpointed_blocks", "offloaded_bytes", "peak_allocated_bytes"),
)


def write_record(folder: Path, outcome: Outcome) -> dict[str, Any]:
    ranks = sorted(
        (json.loads(path.read_text()) for path in folder.glob("ranks/*.json")), key=lambda rank: rank["rank"]
    )
    record = {
        "format": RECORD_FORMAT,
        "exit_code": _exit_code(folder, outcome, ranks),
        "diagnosis": None,
        "ranks": [{key: rank.get(key) for key in _RANK_KEYS} for rank in ranks],
    }
    write_atomically(folder / "record.json", json.dumps(record, indent=2) + "\n")
    shutil.rmtree(folder / "ranks", ignore_errors=True)
    return record


def _exit_code(folder: Path, outcome: Outcome, ranks: list[dict[str, Any]]) -> int:
    """The launcher reports every failure as 1, so the failing rank's own code is looked up."""
    if outcome.stopped_by:
        return 128 + outcome.stopped_by
    if outcome.returncode == 0:
        return 0
    killed = re.search(
        r"Root Cause.*?exitcode\s*: -(\d+)", (folder / LOG).read_text(encoding="utf-8"), re.DOTALL
    )
    if killed:
        return 128 + int(killed[1])
    failed = sorted((rank for rank in ranks if rank.get("exit_code")), key=lambda rank: rank["ended"])
    if failed:
        return int(failed[0]["exit_code"])
    return 128 - outcome.returncode if outcome.returncode < 0 else outcome.returncode
