"""A plan on one screen: the verdict, the choices, where the memory goes, and what else was considered."""

from collections.abc import Mapping
from typing import Any

from ckptlaunch.cli.screen import NO_BREAK, Screen, count_text, duration_text
from ckptlaunch.common.units import GIB, gib
from ckptlaunch.estimate.memory import Memory
from ckptlaunch.job.schema import flag, spelled
from ckptlaunch.planning.plan import Plan

# Each part has a letter of its own, so the bar needs no colour.
_PARTS = {
    "weights": ("W", "blue"),
    "teacher": ("F", "bright_blue"),
    "optimizer": ("O", "magenta"),
    "gradients": ("G", "cyan"),
    "activations": ("A", "green"),
    "logits": ("L", "yellow"),
    "temporaries": ("T", "yellow"),
    "buffers": ("B", "bright_magenta"),
    "extra": ("X", "bright_yellow"),
    "margin": ("~", "dim"),
    "rest": ("#", "green"),
}
_LABELS = {"activation_checkpointing": "checkpointing", "sync_each_batch": "sync each pass"}
_PHASES = {"optimizer": "the optimizer step", "loss": "the loss", "load": "loading", "save": "saving"}
_ALTERNATIVES_SHOWN = 4


def show_plan(screen: Screen, plan: Plan) -> None:
    _verdict(screen, plan)
    screen.line()
    for key, why in plan.reasons.items():
        value = spelled(getattr(plan.job, key)).replace(",", ", ")
        if key == "activation_checkpointing" and value.isdigit() and plan.shape:
            value += f" of {plan.shape.layers}"
        label = _LABELS.get(key, key.replace("_", " "))
        value = f"{value:<13} " if len(value) < 14 else f"{value}: "
        screen.line(f"{label:<15}", (value, "bold"), why, indent=2, hang=31)
    if plan.memory:
        screen.line()
        _memory(screen, plan, plan.memory)
    _alternatives(screen, plan)
    _suggestions(screen, plan)
    notes = [*plan.notes, *(f"Only `ckptlaunch run` applies {line}." for line in plan.run_only)]
    if notes or plan.warnings:
        screen.line()
    for note in notes:
        screen.line(("Note: ", "cyan"), note, hang=6)
    for warning in plan.warnings:
        screen.line(("Warning: ", "yellow"), warning, hang=9)


def _verdict(screen: Screen, plan: Plan) -> None:
    job, machine = plan.job, plan.spec.machine
    where = f"{machine.gpus} × {machine.gpu.name}"
    if machine.nodes > 1:
        where += f" on {machine.nodes} nodes"
    if plan.estimate is None:
        screen.line(("Not estimated", "bold yellow"), f": {where}, global batch {job.global_batch}")
        return
    shape, memory = plan.estimate.shapes.trained, plan.estimate.memory
    verdict = ("Fits", "bold green") if memory.fits else ("Does not fit", "bold red")
    need = f"{gib(memory.required_bytes)} of {gib(memory.capacity_bytes)} on each of {where}"
    if memory.fits_gpu and not memory.fits_host:
        need = (
            f"{gib(memory.host_bytes)} of {gib(memory.host_capacity_bytes or 0)} of host memory, for {where}"
        )
    screen.line(verdict, f": {need}")
    mode = f"{job.mode} ({job.quant})" if job.quant else job.mode
    sizes = f"{count_text(shape.parameters)} parameters, {count_text(plan.trainable_parameters or 0)} trained"
    screen.line(f"{job.model}: {sizes}; {shape.origin}", hang=2)
    screen.line(
        f"{mode} · {job.seq_len:,} tokens · global batch {job.global_batch} · mixed precision {job.mixed_precision}",
        hang=2,
    )


def _memory(screen: Screen, plan: Plan, memory: Memory) -> None:
    parts = {name: memory.parts[name] for name in _PARTS if name in memory.parts}
    parts["margin"] = memory.required_bytes - sum(parts.values())
    phase = memory.peak_phase
    worst = max(memory.phases, key=memory.phases.__getitem__)
    screen.line(
        ("Memory of a GPU", "bold"),
        f" at its peak, in {_PHASES.get(phase, phase)}: {gib(memory.peak_allocated_bytes)} allocated",
    )
    screen.line(*memory_bar(parts, memory.capacity_bytes, screen.width - 4), indent=2)
    legend: list[str | tuple[str, str]] = []
    for name, size in parts.items():
        if size >= memory.required_bytes / 1000:
            legend += [
                _PARTS[name],
                f"{NO_BREAK}{name}{NO_BREAK}{size / GIB:,.{1 if size > GIB / 10 else 2}f}  ",
            ]
    screen.line(*legend, indent=2)
    if worst != phase:
        screen.line(
            f"The margin covers {_PHASES.get(worst, worst)}, which peaks higher: {gib(memory.phases[worst])}.",
            indent=2,
        )
    limit = f" of {gib(memory.host_capacity_bytes)}" if memory.host_capacity_bytes else ""
    screen.line(("Host memory", "bold"), f": {gib(memory.host_bytes)}{limit} a node")
    if plan.speed and memory.fits and not plan.spec.machine.on_cpu:
        speed = (
            f": about {plan.speed.tokens_per_second_per_gpu:,.0f} tokens/s a GPU, "
            f"{duration_text(plan.speed.step_seconds)} a step"
        )
        if plan.training_seconds and plan.job.tokens:
            speed += f"; {count_text(plan.job.tokens)} tokens take {duration_text(plan.training_seconds)}"
        screen.line(("Speed", "bold"), speed, hang=2)


def memory_bar(parts: Mapping[str, int], capacity: int, width: int) -> list[tuple[str, str]]:
    """Draws the parts to scale. `|` marks the card's size. What does not fit runs on past it."""
    scale = (width - 2) / max(capacity, sum(parts.values()))
    cells: list[tuple[str, str]] = []
    total = 0
    for name, size in parts.items():
        total += size
        cells += [_PARTS[name]] * (round(total * scale) - len(cells))
    edge = round(capacity * scale)
    cells += [(".", "dim")] * (edge - len(cells))
    return [("|", "bold"), *cells[:edge], ("|", "bold"), *((letter, "red") for letter, _ in cells[edge:])]


def _alternatives(screen: Screen, plan: Plan) -> None:
    if not plan.alternatives:
        return
    rows = []
    for other in sorted(plan.alternatives, key=lambda other: -other.relative_speed)[:_ALTERNATIVES_SHOWN]:
        words = [
            _short(key, value)
            for key, value in other.change.items()
            if key not in ("grad_accum", "sync_each_batch", "dtype")
        ]
        rows.append(
            ("  " + ", ".join(words), gib(other.required_bytes), f"{other.relative_speed:.2f}×", other.why)
        )
    screen.line()
    screen.table(("Alternatives", "needs", "speed", "why not"), rows, right=(1, 2))


def _short(key: str, value: Any) -> str:
    if key == "activation_checkpointing":
        return {"none": "no checkpointing", "full": "checkpoint all"}.get(value, f"checkpoint {value}")
    return value if key == "strategy" else f"{key.replace('_', '-')} {spelled(value)}"


def change_flags(change: Mapping[str, Any]) -> list[str]:
    def typed(key: str, value: Any) -> str:
        return f"{value / GIB:.6g}GiB" if key.endswith("_memory") else spelled(value)

    return [word for key, value in change.items() for word in (flag(key), typed(key, value))]


def _suggestions(screen: Screen, plan: Plan) -> None:
    if plan.fits is not False:
        return
    screen.line()
    if not plan.suggestions:
        screen.line(
            "No single change makes this fit. Try several at once: more GPUs, --mode qlora, a shorter --seq-len."
        )
        return
    screen.line(("Any one of these would fit", "bold"), " (* changes what is trained)")
    for suggestion in plan.suggestions:
        mark = "* " if suggestion.changes_training else "  "
        flags = " ".join(change_flags(suggestion.change))
        screen.line(
            mark, (f"{flags:<27} ", "bold"), f"{suggestion.why} ({gib(suggestion.required_bytes)})", hang=30
        )
