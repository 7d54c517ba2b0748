"""`ckptlaunch compare`"""

import json
from itertools import product
from typing import Any

import click
from rich.text import Text

from ckptlaunch.cli.job_request import plan_for, read_request
from ckptlaunch.cli.options import JobCommand
from ckptlaunch.cli.report import memory_bar
from ckptlaunch.cli.screen import Screen
from ckptlaunch.common.errors import InputError
from ckptlaunch.common.units import GIB, gib
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.planner import qlora_saving

_LISTS = ("gpu_type", "gpus", "mode")
_MOST_PLANS = 256
_BAR = 14


@click.command(cls=JobCommand, short_help="Tabulate modes, GPU counts and cards.")
@click.option("--json", "as_json", is_flag=True, help="Print a list of plans as JSON.")
def compare(as_json: bool, **options: Any) -> None:
    """Plan every combination of --mode, --gpus and --gpu-type, which take comma lists here.

    \b
      ckptlaunch compare --model 8b --mode full,lora,qlora --gpus 1,2,8
      ckptlaunch compare --model 70b --gpus 8 --gpu-type a100-80gb,h100,h200
    """
    lists = [
        [None] if options[key] is None else list(dict.fromkeys(options[key].split(","))) for key in _LISTS
    ]
    if all(len(values) == 1 for values in lists) and options["mode"] is None:
        lists[-1] = ["full", "lora", "qlora"]
    combinations = list(product(*lists))
    if len(combinations) > _MOST_PLANS:
        raise InputError(
            f"That is {len(combinations)} plans, over the limit of {_MOST_PLANS}. Shorten the lists."
        )
    plans = [
        plan_for(read_request(options | dict(zip(_LISTS, values, strict=True)))) for values in combinations
    ]
    if as_json:
        click.echo(json.dumps([plan.to_dict() for plan in plans], indent=2))
    else:
        _show(plans)
    raise SystemExit(int(not any(plan.fits for plan in plans)))


def _show(plans: list[Plan]) -> None:
    screen, first, rows = Screen(), plans[0], []
    for plan in plans:
        job, memory = plan.job, plan.memory
        assert memory is not None and plan.speed is not None
        weights = min(memory.parts.get("weights", 0), memory.required_bytes)
        bar = memory_bar(
            {"weights": weights, "rest": memory.required_bytes - weights}, memory.capacity_bytes, _BAR
        )
        checkpointing = {"none": "", "full": " +ckpt"}.get(
            str(job.activation_checkpointing), f" +ckpt{job.activation_checkpointing}"
        )
        setup = (
            f"{job.strategy} b{job.micro_batch}{checkpointing}{' +off' * bool(job.offload)}"
            if plan.fits
            else "does not fit"
        )
        speed = f"{plan.speed.tokens_per_second_per_gpu:,.0f}" if plan.fits else ""
        rows.append(
            (
                f"{job.gpus}×{job.gpu_type}",
                job.mode,
                f"{memory.required_bytes / GIB:,.1f}",
                Text.assemble(*bar),
                speed,
                setup,
            )
        )
    screen.line(
        f"{first.job.model} at {first.job.seq_len:,} tokens; {first.shape.origin if first.shape else ''}",
        hang=2,
    )
    screen.line()
    screen.table(("GPUs", "mode", "GiB", "of the card", "tokens/s", "setup"), rows, right=(2, 4))
    screen.line()
    screen.line(
        "Figures are for one GPU. W is weights and # the rest; b is the micro-batch, +ckpt "
        "checkpointing and +off offload."
    )
    _savings(screen, plans)
    for note in dict.fromkeys(note for plan in plans for note in plan.notes):
        screen.line(("Note: ", "cyan"), note, hang=6)
    for warning in dict.fromkeys(w for plan in plans for w in plan.warnings if not w.startswith("QLoRA")):
        screen.line(("Warning: ", "yellow"), warning, hang=9)


def _savings(screen: Screen, plans: list[Plan]) -> None:
    """QLoRA beside LoRA under one setup, so that the difference is the quantisation's alone."""
    lines = []
    for lora, qlora in product(plans, plans):
        if (
            (lora.job.mode, qlora.job.mode) == ("lora", "qlora")
            and all(getattr(lora.job, key) == getattr(qlora.job, key) for key in _LISTS[:2])
            and qlora.shape
        ):
            saved, share = qlora_saving(qlora.job, qlora.shape)
            lines.append(f"{lora.job.gpus}×{lora.job.gpu_type}: {gib(saved)} ({share:.0%})")
    if lines:
        screen.line()
        screen.line(("QLoRA's saving over LoRA", "bold"), " on a GPU, with the same setup")
        for line in lines:
            screen.line(line, indent=2)
