"""How a run ended, for the terminal."""

from collections.abc import Callable, Mapping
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
    """Shows the predicted figures beside the measured ones."""
    job = record["job"]
    on_cpu = job["gpu_type"] == "cpu"

    def row(label: str, key: str, as_text: Callable[[float], str]) -> list[str]:
        predicted = record["predicted"][key]
        measured = record[key]
        figures = [as_text(figure) if figure else "none" for figure in (predicted, measured)]
        error = f"{predicted / measured - 1:+.0%}" if predicted and measured and not on_cpu else ""
        return [label, *figures, error]

    rows = [
        row("Peak memory", "peak_allocated_bytes", gib),
        row("Tokens/s per rank" if on_cpu else "Tokens/s per GPU", "tokens_per_second_per_gpu", count_text),
    ]
    screen.table(["", "Predicted", "Measured", "Error"], rows, right=(1, 2, 3))
    if on_cpu:
        screen.line(
            "These were CPU ranks, on which memory is not measured and speed is only roughly modelled."
        )
    longest = record["longest_sequence"]
    if record["predicted"]["peak_allocated_bytes"] and longest and longest < job["seq_len"]:
        screen.line(f"The plan is for {job['seq_len']} tokens; the longest batch had {longest}.")
