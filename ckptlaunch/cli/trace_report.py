"""A trace on the screen: its peak beside the formula's, memory over the step, and the largest tensors."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from ckptlaunch.cli.screen import Screen
from ckptlaunch.common.units import GIB, MIB
from ckptlaunch.job.schema import spelled
from ckptlaunch.libraries.trainer_table import SHORT_DTYPES
from ckptlaunch.rehearsal.comparison import Comparison

_ROWS = 6
_AXIS_WIDTH = 12


def size_text(size: float) -> str:
    if size >= GIB:
        return f"{size / GIB:,.2f} GiB"
    decimals = 0 if size >= 16 * MIB else 2
    return f"{size / MIB:,.{decimals}f} MiB"


def show_trace(screen: Screen, trace: Mapping[str, Any], result: Comparison) -> None:
    screen.line()
    memory = result.plan.memory
    formula = result.formula_bytes
    peak = trace["peak"] if memory is None else memory.peak_allocated_bytes
    beside = f"; the formula alone gives {size_text(formula)} ({peak / formula - 1:+.1%})" if formula else ""
    screen.line(("Traced peak", "bold"), f": {size_text(peak)}{beside}", hang=2)
    if result.stand_ins:
        swaps = ", ".join(
            f"{key} {spelled(ran)} in place of {spelled(own)}" for key, (ran, own) in result.stand_ins.items()
        )
        screen.line(
            f"This setup cannot be traced as it is, so the trace has {swaps}. It peaks at "
            f"{size_text(trace['peak'])} and is shown below. The difference is estimated.",
            indent=2,
        )
    if any(result.extras.values()):
        screen.line(
            f"Beyond the formula the script holds {result.extras['extra_memory']:,} bytes for each token, and "
            f"{size_text(result.extras['extra_resident'])} throughout. The plan includes both.",
            indent=2,
        )
    screen.line()
    for line in chart(trace["timeline"], " ▁▂▃▄▅▆▇█" if screen.unicode else " .:#"):
        screen.console.print(line, soft_wrap=True)
    screen.line()
    screen.table(("At the peak", "kind", "made by", "shape"), map(_tensor_row, trace["largest"]))


def _tensor_row(tensor: Mapping[str, Any]) -> tuple[str, ...]:
    made_by = tensor["module"]
    if tensor["operation"]:
        made_by += f": {tensor['operation'].strip('_')}"
    shape = "×".join(map(str, tensor["shape"]))
    dtype = SHORT_DTYPES.get(tensor["dtype"], tensor["dtype"])
    return f"  {size_text(tensor['bytes']):>10}", tensor["part"], made_by, f"{shape} {dtype}"


def chart(timeline: Sequence[Sequence[Any]], levels: str) -> list[str]:
    """Draws a column for each (bytes, phase), with the phases named below.

    `levels` holds the characters for a cell, from empty to full.
    """
    top = max(size for size, _ in timeline)
    steps_per_row = len(levels) - 1
    heights = [round(size / top * _ROWS * steps_per_row) for size, _ in timeline]
    axis_labels = {_ROWS - 1: size_text(top), 0: "0"}
    lines = []
    for row in reversed(range(_ROWS)):
        above_the_floor = (max(height - row * steps_per_row, 0) for height in heights)
        cells = "".join(levels[min(steps, steps_per_row)] for steps in above_the_floor)
        lines.append(f"{axis_labels.get(row, ''):>{_AXIS_WIDTH}} |{cells.rstrip()}")
    return [*lines, f"{'':{_AXIS_WIDTH}}  {_phase_names(timeline)}"]


def _phase_names(timeline: Sequence[Sequence[Any]]) -> str:
    """Each phase's name, as wide as its columns. Its initial stands in where the name has no room."""
    names = ""
    for phase, columns in groupby(phase for _, phase in timeline):
        width = len(list(columns))
        name = phase if len(phase) <= width else phase[0].upper()
        names += name.ljust(width, "-")
    return names
