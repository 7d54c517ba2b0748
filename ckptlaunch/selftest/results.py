"""What a selftest finds."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ckptlaunch.hardware.measurements import Measurement

_FORMAT = 1


class Check(NamedTuple):
    name: str
    passed: bool
    detail: str


class NotChecked(NamedTuple):
    name: str
    detail: str


class CheckFailedError(Exception):
    """The message is the detail of the check that has failed."""


class Row(NamedTuple):
    """One measured run."""

    name: str
    job: dict[str, Any]
    outcome: str  # as in record.json
    predicted_bytes: int
    peak_allocated_bytes: int | None = None  # CPU ranks measure none
    peak_reserved_bytes: int | None = None
    tokens_per_second_per_gpu: float | None = None
    model_config: dict[str, Any] | None = None  # of a model that existed only during the selftest


@dataclass
class Results:
    checks: list[Check] = field(default_factory=list)
    not_checked: list[NotChecked] = field(default_factory=list)
    cards: dict[str, Measurement] = field(default_factory=dict)  # by nvidia-smi's number
    stored_in: Path | None = None
    why_not_stored: str | None = None
    rows: list[Row] = field(default_factory=list)
    logs: Path | None = None  # they are kept after a failure
    seconds: float = 0

    @property
    def failed(self) -> list[Check]:
        return [check for check in self.checks if not check.passed]

    @property
    def rows_with_memory(self) -> list[Row]:
        return [row for row in self.rows if row.peak_allocated_bytes]

    def to_dict(self) -> dict[str, Any]:
        cards = [
            {
                "number": number,
                "context_bytes": card.context,
                "context_with_peers_bytes": card.context_with_peers,
                "tflops": card.tflops,
                "host_link": card.host_link,
                "gpu_link": card.gpu_link,
            }
            for number, card in self.cards.items()
        ]
        memory = [
            {
                "name": row.name,
                "predicted_bytes": row.predicted_bytes,
                "measured_bytes": row.peak_allocated_bytes,
            }
            for row in self.rows_with_memory
        ]
        return {
            "format": _FORMAT,
            "checks": [check._asdict() for check in self.checks],
            "not_checked": [each._asdict() for each in self.not_checked],
            "measured": {
                "cards": cards,
                "stored_in": self.stored_in and str(self.stored_in),
                "memory": memory,
                "seconds": round(self.seconds, 1),
            },
            "logs": self.logs and str(self.logs),
        }
