"""The files through which a selftest and its processes talk. Each check has a working directory of its own."""

from pathlib import Path

TASK = Path("task.json")
OUTPUT = Path("output")  # the Trainer's
REPORT = Path("report.json")


def report_of_rank(rank: int) -> Path:
    return Path(f"report-{rank}.json")
