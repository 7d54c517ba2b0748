"""The worked example in docs/memory.md has the product's numbers, and its arithmetic gives them."""

import json
import math
import re

import pytest
from memory_example import FIGURE, JOB, figure

from ckptlaunch import Job, make_plan
from ckptlaunch.common.units import GIB, gib
from ckptlaunch.estimate import margin
from tests.support.commands import cli
from tests.support.doc_commands import shown_in
from tests.support.paths import ROOT

PAGE = ROOT / "docs" / "memory.md"
EXAMPLE = PAGE.read_text().partition("## A worked example")[2].partition("\n## ")[0]


def planned(**changes):
    return make_plan(Job(**JOB.given() | changes))


def worked_out(arithmetic):
    """The value of a sum of products, such as `1,024 × 4 ÷ 8 + 2 × 3`."""
    total = 0
    for term in arithmetic.replace(",", "").split(" + "):
        product, _, divisor = term.partition(" ÷ ")
        total += math.prod(map(int, product.split(" × "))) / int(divisor or 1)
    return total


def test_the_command_plans_the_job_that_is_drawn():
    [shown] = [shown for shown in shown_in(PAGE) if shown.typed in EXAMPLE]
    assert json.loads(cli(*shown.words, "--json").stdout)["memory"] == planned().to_dict()["memory"]


def test_the_figure_is_up_to_date():
    assert FIGURE.read_text() == figure(planned().memory), "Run `python benchmarks/memory_example.py`."


def test_each_part_has_its_row_and_its_arithmetic_gives_it():
    parts = planned().memory.parts
    rows = re.findall(r"(?m)^\| (\w+) \| (\d[^|]*) \| ([\d.]+) \|", EXAMPLE)
    assert {name.lower(): shown for name, _, shown in rows} == {
        name: f"{size / GIB:.2f}" for name, size in parts.items()
    }
    for name, arithmetic, _ in rows:
        assert worked_out(arithmetic) == pytest.approx(parts[name.lower()], abs=0.005 * GIB), name


def test_the_steps_to_the_verdict():
    plan, longer, fused = planned(), planned(seq_len=16384), planned(loss="fused")
    memory = plan.memory
    peak = f"{memory.peak_allocated_bytes / GIB:.2f}"
    context = f"{memory.context_bytes / GIB:.1f}"
    usable = margin.less_headroom(memory.capacity_bytes, memory.headroom)
    statements = [
        f"has {plan.shape.parameters:,} parameters",
        f"fullest during the {memory.peak_phase}",
        f"**{peak}**",
        f"needs only {memory.phases['backward'] / GIB:.2f} GiB",
        f"{1 + margin.ALLOCATOR_SLACK:.2f} × {peak} + {context} = {gib(memory.required_bytes)}",
        f"The card has {memory.capacity_bytes / GIB:.2f} GiB",
        f"keeps {memory.headroom:.0%} of that free",
        f"leaves {usable / GIB:.2f} GiB",
        f"is `{plan.verdict}`",
        f"needs {memory.host_bytes / GIB:.0f} GiB",
        f"requires {gib(longer.memory.required_bytes)} and no longer fits",
        f"requires only {gib(fused.memory.required_bytes)}",
    ]
    prose = " ".join(EXAMPLE.split())
    assert [statement for statement in statements if statement not in prose] == []
    assert not longer.fits
