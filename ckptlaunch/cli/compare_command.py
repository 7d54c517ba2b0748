"""`ckptlaunch compare`"""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from math import prod
from typing import Any

import click
from rich.text import Text

from ckptlaunch.cli.finish_report import marks, show_finish
from ckptlaunch.cli.job_request import plan_for, progress, read_request
from ckptlaunch.cli.options import JobCommand
from ckptlaunch.cli.report import memory_bar, not_understood_text
from ckptlaunch.cli.screen import Screen
from ckptlaunch.common.errors import InputError, shown
from ckptlaunch.common.secrets.hiding_streams import print_json
from ckptlaunch.common.units import GIB, gib
from ckptlaunch.estimate.verdict import Verdict
from ckptlaunch.job.origin import Origin
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.qlora import qlora_saving
from ckptlaunch.planning.rules.job_rule import ModeNotAllowedError
from ckptlaunch.spec import Spec

_LISTS = ("gpu_type", "gpus", "mode")
_MOST_PLANS = 256
_RARER_MARKS = {"+fused": "a fused loss", "+tiles": "tiled MLPs", "+cp": "the GPUs that share a sequence"}
_BAR_WIDTH = 14


class _CompareCommand(JobCommand):
    comma_lists = (*_LISTS, "price")


@click.command(cls=_CompareCommand, short_help="Compare modes, GPU counts and cards in one table.")
@click.option("--json", "as_json", is_flag=True, help="Print a list of plans as JSON.")
def compare(as_json: bool, **options: Any) -> None:
    """Plan every combination of --mode, --gpus and --gpu-type, which take comma lists here.

    \b
      ckptlaunch compare --model 8b --mode full,lora,qlora --gpus 1,2,8
      ckptlaunch compare --model 70b --gpus 8 --gpu-type a100-80gb,h100,h200

    With --price, which takes one price for each --gpu-type, it marks the fastest and the cheapest.
    """
    plans: list[Plan] = []
    refusals: dict[str, ModeNotAllowedError] = {}
    prices = _prices(options)
    for combination in _combinations(options):
        combination["price"] = prices.get(combination["gpu_type"])
        shape = plans[0].shape if plans else None  # what was worked out for it then serves every plan
        try:
            plans.append(plan_for(replace(read_request(options | combination), shape=shape)))
        except ModeNotAllowedError as error:
            refusals[combination["mode"]] = error
    if not plans:
        raise next(iter(refusals.values()))
    _refuse_a_shared_price(plans)
    for mode, refusal in refusals.items():
        progress(f"{mode} is left out. {refusal}")
    if as_json:
        print_json([plan.to_dict() | marked for plan, marked in zip(plans, marks(plans), strict=True)])
    else:
        _show(plans)
    raise SystemExit(0 if any(plan.fits for plan in plans) else 1)


def _combinations(options: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Every way to take one value from each list. With no list and no --mode, the three modes are compared."""
    lists = {key: _listed(options[key]) for key in _LISTS}
    if options["mode"] is None and all(len(values) == 1 for values in lists.values()):
        lists["mode"] = ["full", "lora", "qlora"]
    count = prod(map(len, lists.values()))
    if count > _MOST_PLANS:
        raise InputError(f"That is {count} plans, over the limit of {_MOST_PLANS}. Shorten the lists.")
    return [dict(zip(lists, values, strict=True)) for values in product(*lists.values())]


def _listed(option: str | None) -> list[str | None]:
    """The distinct values of a comma list. An option that is left out has the one value None."""
    if option is None:
        return [None]
    if re.search(r"\d,0\d\d", option):
        raise InputError(f"{shown(option)} could be a list or one number. Write 1024 for 1,024.")
    return list(dict.fromkeys(option.split(",")))


def _prices(options: Mapping[str, Any]) -> dict[str | None, str]:
    """The price of each --gpu-type, as it was typed. The two lists go in the same order."""
    if options["price"] is None:
        return {}
    cards = options["gpu_type"].split(",") if options["gpu_type"] else [None]
    prices = options["price"].split(",")
    if len(prices) != len(cards):
        raise InputError(
            f"--price {shown(options['price'])} must hold one price for each --gpu-type, in the same order: "
            f"{len(cards)} in all. Put commas between them, and write decimals with a point."
        )
    by_card: dict[str | None, str] = {}
    for card, price in zip(cards, prices, strict=True):
        if by_card.setdefault(card, price) != price:
            raise InputError(f"--price gives {shown(card)} two prices. Keep one.")
    return by_card


def _refuse_a_shared_price(plans: list[Plan]) -> None:
    """A job file's one price cannot be that of several kinds of card."""
    from_file = [
        plan for plan in plans if plan.spec.machine.price and plan.origins["price"] is not Origin.FLAG
    ]
    if len({plan.spec.machine.gpu.name for plan in from_file}) > 1:
        raise InputError(
            "The job has one price for several cards. Give --price, with one for each --gpu-type."
        )


def _show(plans: list[Plan]) -> None:
    screen = Screen()
    training = plans[0].spec.training
    shape = plans[0].estimated().shapes.trained
    screen.line(f"{training.model} at {training.seq_len:,} tokens; {shape.origin}", hang=2)
    screen.line()
    headings = ("GPUs", "mode", "GiB", "of the card", "tokens/s", "setup")
    screen.table(headings, [_row(plan) for plan in plans], right=(2, 4))
    screen.line()
    screen.line(
        "Figures are for one GPU. In a bar, W is the weights and # is the rest. In a setup, b is the "
        "micro-batch, +ckpt is checkpointing and +off is offload."
    )
    setups = " ".join(_short_layout(plan.spec) for plan in plans)
    if used := [f"{mark} is {meaning}" for mark, meaning in _RARER_MARKS.items() if mark in setups]:
        screen.line(f"{'; '.join(used)}.")
    if any(plan.verdict is Verdict.TIGHT for plan in plans):
        screen.line("A tight setup may run out of memory. `ckptlaunch plan` says what would give it room.")
    for unknown in dict.fromkeys(not_understood_text(plan) for plan in plans if plan.not_understood):
        screen.line(("Unknown: ", "yellow"), f"{unknown}. The figures are for the rest.", hang=9)
    if data := plans[0].data:
        from ckptlaunch.cli.data_report import show_data

        show_data(screen, data, with_setup=False)
    show_finish(screen, plans, _cards)
    _savings(screen, plans)
    for note in dict.fromkeys(note for plan in plans for note in plan.notes):
        screen.line(("Note: ", "cyan"), note, hang=6)
    for warning in dict.fromkeys(warning for plan in plans for warning in plan.warnings):
        if not warning.startswith("QLoRA"):
            screen.line(("Warning: ", "yellow"), warning, hang=9)


def _row(plan: Plan) -> tuple[str | Text, ...]:
    _, memory, speed = plan.estimated()
    weights = min(memory.parts.get("weights", 0), memory.required_bytes)
    parts = {"weights": weights, "rest": memory.required_bytes - weights}
    bar = memory_bar(parts, memory.capacity_bytes, _BAR_WIDTH)
    return (
        _cards(plan),
        plan.spec.training.mode,
        f"{memory.required_bytes / GIB:,.1f}",
        Text.assemble(*bar),
        f"{speed.tokens_per_second_per_gpu:,.0f}" if memory.fits else "",
        _outcome(plan),
    )


def _outcome(plan: Plan) -> str:
    """The setup, with the verdict unless that is `fits`."""
    if plan.verdict is Verdict.NO:
        return "does not fit"
    setup = _short_layout(plan.spec)
    return setup if plan.verdict is Verdict.FITS else f"{plan.verdict}: {setup}"


def _cards(plan: Plan) -> str:
    return f"{plan.spec.machine.gpus}×{plan.spec.machine.gpu.name}"


def _short_layout(spec: Spec) -> str:
    layout = spec.layout
    words = [layout.strategy.name, f"b{layout.micro_batch}"]
    if layout.activation_checkpointing == "full":
        words.append("+ckpt")
    elif layout.checkpoints:
        words.append(f"+ckpt{layout.activation_checkpointing}")
    if layout.offload:
        words.append("+off")
    if spec.fused_loss == "torch":
        words.append("+fused")
    if layout.mlp_tiles > 1:
        words.append("+tiles")
    if layout.context_parallel > 1:
        words.append(f"+cp{layout.context_parallel}")
    return " ".join(words)


def _savings(screen: Screen, plans: list[Plan]) -> None:
    """Shows QLoRA beside LoRA under one setup, so that the difference is the quantisation's alone."""
    cards_with_lora = {_cards(plan) for plan in plans if plan.spec.training.mode == "lora"}
    lines = []
    for plan in plans:
        if plan.spec.training.is_quantised and _cards(plan) in cards_with_lora:
            saving = qlora_saving(plan.spec, plan.estimated().shapes)
            lines.append(f"{_cards(plan)}: {gib(saving.bytes)} ({saving.share:.0%})")
    if lines:
        screen.line()
        screen.line(("QLoRA's saving over LoRA", "bold"), " on a GPU, with the same setup")
        for line in lines:
            screen.line(line, indent=2)
