"""How a run ended, for the terminal."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ckptlaunch.cli.screen import Screen, count_text
from ckptlaunch.common.units import gib


def show_outcome(screen: Screen, record: Mapping[str, Any], folder: Path) -> None:
    screen.line()
    if diagnosis := record["diagnosis"]:
        screen.line((diagnosis["summary"], "bold red"))
        for label, key in (("Error", "error"), ("Cause", "explanation"), ("Next", "next_step")):
            if diagnosis[key]:
                screen.line((f"{label + ':':7}", "cyan"), diagnosis[key], indent=2, hang=9)
    elif record["tokens_per_second_per_gpu"] or record["peak_allocated_bytes"]:
        _compare(screen, record)
    ending = f"Ended with exit code {record['exit_code']}" if diagnosis else "Finished"
    screen.line(f"{ending}. The log and record.json are in {folder}.")


def _compare(screen: Screen, record: Mapping[str, Any]) -> None:
    job, rows = record["job"], []
    unit = "rank" if job["gpu_type"] == "cpu" else "GPU"
    figures = {"peak_allocated_bytes": "Peak memory", "tokens_per_second_per_gpu": f"Tokens/s a {unit}"}
    for key, label in figures.items():
        predicted, measured = record["predicted"][key], record[key]
        text = gib if key.endswith("bytes") else count_text
        error = f"{predicted / measured - 1:+.0%}" if predicted and measured and unit == "GPU" else ""
        rows.append(
            [label, text(predicted) if predicted else "none", text(measured) if measured else "none", error]
        )
    screen.table(["", "Predicted", "Measured", "Error"], rows, right=(1, 2, 3))
    if job["gpu_type"] == "cpu":
        screen.line(
            "These were CPU ranks, on which memory is not measured and speed is only roughly modelled."
        )
    if record["predicted"]["peak_allocated_bytes"] and 0 < (record["longest_sequence"] or 0) < job["seq_len"]:
        screen.line(
            f"The plan is for {job['seq_len']} tokens; the longest batch had {record['longest_sequence']}."
        )
