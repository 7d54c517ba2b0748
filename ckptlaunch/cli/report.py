"""A plan on one screen: the verdict, the choices, where the memory goes, and what else was considered."""

from collections.abc import Mapping
from typing import Any

from ckptlaunch.cli.screen import NO_BREAK, Piece, Screen, count_text, duration_text, money_text
from ckptlaunch.common.units import GIB, gib, percent
from ckptlaunch.estimate.memory import Memory
from ckptlaunch.estimate.verdict import Verdict
from ckptlaunch.job.schema import change_flags, spelled
from ckptlaunch.job.tasks import Task
from ckptlaunch.planning.plan import Plan
from ckptlaunch.spec.layout import SWITCHED_OFF

_MOST_NAMES = 40  # of what is not understood; the JSON has all
_VERDICTS = {
    Verdict.FITS: ("Fits", "bold green"),
    Verdict.TIGHT: ("Tight", "bold yellow"),
    Verdict.NO: ("Does not fit", "bold red"),
    Verdict.UNKNOWN: ("Unknown", "bold yellow"),
}
# Each part has a letter of its own, so the bar needs no colour.
_PARTS = {
    "weights": ("W", "blue"),
    "teacher": ("F", "bright_blue"),
    "reference": ("F", "bright_blue"),
    "reward_models": ("R", "bright_blue"),
    "vllm": ("V", "bright_cyan"),
    "kv_cache": ("K", "bright_green"),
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
_PHASES = {
    "forward": "the forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimizer step",
    "loss": "the loss",
    "load": "loading",
    "save": "saving",
    "log_probabilities": "the passes for log-probabilities",
    "rewards": "the reward model's pass",
}
_ALTERNATIVES_SHOWN = 4
_KEYS_LEFT_OUT_OF_ALTERNATIVES = ("grad_accum", "sync_each_batch", "dtype", "checkpoint_format")
_SWITCHES = {"mlp_tiles": "no tiles", "context_parallel": "no context parallel"}  # when they are off
_SMALLEST_SHARE_IN_THE_LEGEND = 0.001

# Columns of the screen.
_INDENT = 2
_LABEL_WIDTH = 15
_VALUE_WIDTH = 14
_FLAGS_WIDTH = 28


def show_plan(screen: Screen, plan: Plan, *, in_flags: bool = True) -> None:
    """Without `in_flags`, what speaks of flags and of `run` is left out, as a recipe has words of its own."""
    _headline(screen, plan)
    screen.line()
    _choices(screen, plan)
    if plan.memory:
        screen.line()
        _memory(screen, plan.memory, plan.spec.training.task)
        _speed(screen, plan)
    if plan.data:
        from ckptlaunch.cli.data_report import show_data

        show_data(screen, plan.data)
    notes = list(plan.notes)
    if in_flags:
        _alternatives(screen, plan)
        _gains(screen, plan)
        _suggestions(screen, plan)
        notes += [f"Only `ckptlaunch run` applies {line}." for line in plan.run_only]
    if notes or plan.warnings:
        screen.line()
    for note in notes:
        screen.line(("Note: ", "cyan"), note, hang=6)
    for warning in plan.warnings:
        screen.line(("Warning: ", "yellow"), warning, hang=9)


def verdict_word(plan: Plan) -> Piece:
    return _VERDICTS[plan.verdict]


def need_text(memory: Memory) -> str:
    """What is needed of what there is: of a GPU's memory, or of the host's if that is the shorter of the two."""
    if not _host_is_the_limit(memory):
        return f"{gib(memory.required_bytes)} of {gib(memory.capacity_bytes)}"
    if memory.host_capacity_bytes is None:
        return f"{gib(memory.host_bytes)} of host memory"
    return f"{gib(memory.host_bytes)} of {gib(memory.host_capacity_bytes)} of host memory"


def _host_is_the_limit(memory: Memory) -> bool:
    if not memory.fits_host:
        return memory.tensors_fit
    return memory.has_room_on_gpu and not memory.has_room_on_host


def show_verdict(screen: Screen, plan: Plan, need: str) -> None:
    """Shows the verdict with `need`, which says what the estimate needs, and why the verdict is in doubt if it is."""
    memory = plan.estimated().memory
    if plan.not_understood:
        screen.line(verdict_word(plan), f": {not_understood_text(plan)}.", hang=2)
        outcome = "" if memory.fits else ", which does not fit"
        screen.line(f"The part that is understood needs {need}{outcome}.", hang=2)
    else:
        screen.line(verdict_word(plan), f": {need}", hang=2)
    if memory.verdict is not Verdict.TIGHT:
        return
    if memory.has_room_on_gpu and memory.needs_unusual_host:
        screen.line(f"A node with these cards may have only {gib(memory.usual_host_bytes)}.", hang=2)
    elif memory.fits:
        screen.line(
            f"That leaves under {percent(memory.headroom)} free, so it may run out of memory.", hang=2
        )
    else:
        screen.line("The tensors fit, but not with the safety margin, so `run` needs --ignore-fit.", hang=2)


def not_understood_text(plan: Plan) -> str:
    verb = "is" if len(plan.not_understood) == 1 else "are"
    more = len(plan.not_understood) - _MOST_NAMES
    names = ", ".join(plan.not_understood[:_MOST_NAMES]) + (f" and {more:,} more" if more > 0 else "")
    return f"{names} {verb} not understood"


def _headline(screen: Screen, plan: Plan) -> None:
    job = plan.job
    machine = plan.spec.machine
    where = f"{machine.gpus} × {machine.gpu.name}"
    if machine.nodes > 1:
        where += f" on {machine.nodes} nodes"
    if plan.estimate is None:
        screen.line(
            verdict_word(plan), f". Not estimated for {where}, global batch {job.global_batch}", hang=2
        )
        if plan.not_understood:
            screen.line(f"{not_understood_text(plan)}.", hang=2)
        return
    shape = plan.estimate.shapes.trained
    memory = plan.estimate.memory
    if _host_is_the_limit(memory):
        show_verdict(screen, plan, f"{need_text(memory)}, for {where}")
    else:
        on = "on" if machine.gpus == 1 else "on each of"
        show_verdict(screen, plan, f"{need_text(memory)} {on} {where}")
    mode = f"{job.mode} ({job.quant})" if job.quant else str(job.mode)
    sizes = f"{count_text(shape.parameters)} parameters, {count_text(plan.trainable_parameters or 0)} trained"
    screen.line(f"{job.model}: {sizes}; {shape.origin}", hang=2)
    if job.lora_dora and plan.spec.training.has_adapters:
        mode += " with DoRA"
    images = f" with {job.images} image{'' if job.images == 1 else 's'}" if job.images else ""
    sample = f"{job.seq_len:,} tokens{images}"
    screen.line(
        f"{mode} · {sample} · global batch {job.global_batch} · mixed precision {job.mixed_precision}", hang=2
    )
    if plan.spec.training.generates:
        groups = f", {job.num_generations} for each prompt" if job.num_generations else ""
        screen.line(
            f"{job.task} generates {job.generation_batch:,} completions at once{groups}, of up to "
            f"{job.completion_len:,} tokens",
            hang=2,
        )


def _choices(screen: Screen, plan: Plan) -> None:
    """Shows a line for each choice: its key, its value and the reason."""
    labels = {key: _LABELS.get(key, key.replace("_", " ")) for key in plan.reasons}
    width = max(_LABEL_WIDTH, *(len(label) + 1 for label in labels.values()))
    for key, why in plan.reasons.items():
        label = labels[key].ljust(width)
        value = spelled(getattr(plan.job, key)).replace(",", ", ")
        if key == "activation_checkpointing" and value.isdigit() and plan.shape:
            value += f" of {plan.shape.layers}"
        value = value.ljust(_VALUE_WIDTH) if len(value) < _VALUE_WIDTH else f"{value}: "
        screen.line(label, (value, "bold"), why, indent=_INDENT, hang=_INDENT + width + _VALUE_WIDTH)


def _memory(screen: Screen, memory: Memory, task: Task) -> None:
    sizes = dict(memory.parts)
    if task.reference_part in sizes:
        sizes["reference"] = sizes.pop(task.reference_part)
    parts = {name: sizes[name] for name in _PARTS if name in sizes}
    parts["margin"] = memory.required_bytes - sum(parts.values())
    phase = memory.peak_phase
    worst = max(memory.phases, key=memory.phases.__getitem__)
    screen.line(
        ("Memory of a GPU", "bold"),
        f" at its peak, in {_PHASES.get(phase, phase)}: {gib(memory.peak_allocated_bytes)} allocated",
    )
    screen.line(*memory_bar(parts, memory.capacity_bytes, screen.width - 2 * _INDENT), indent=_INDENT)
    screen.line(*_legend(parts, memory.required_bytes), indent=_INDENT)
    if worst != phase:
        screen.line(
            f"The margin covers {_PHASES.get(worst, worst)}, which peaks higher: {gib(memory.phases[worst])}.",
            indent=_INDENT,
        )
    limit = f" of {gib(memory.host_capacity_bytes)}" if memory.host_capacity_bytes else ""
    screen.line(("Host memory", "bold"), f": {gib(memory.host_bytes)}{limit} on each node")


def _legend(parts: Mapping[str, int], total: int) -> list[Piece]:
    legend: list[Piece] = []
    for name, size in parts.items():
        if size >= _SMALLEST_SHARE_IN_THE_LEGEND * total:
            decimals = 1 if size > GIB / 10 else 2
            legend += [
                _PARTS[name],
                f"{NO_BREAK}{name.replace('_', NO_BREAK)}{NO_BREAK}{size / GIB:,.{decimals}f}  ",
            ]
    return legend


def _speed(screen: Screen, plan: Plan) -> None:
    if not (plan.speed and plan.fits) or plan.spec.machine.on_cpu:
        return
    speed = (
        f": about {plan.speed.tokens_per_second_per_gpu:,.0f} tokens/s on each GPU, and "
        f"{duration_text(plan.speed.step_seconds)} for a step"
    )
    if plan.data:
        speed += " at full length"
    if generation := plan.speed.parts.get("generation"):
        speed += f", {generation / plan.speed.step_seconds:.0%} of it in generation"
    if plan.training_seconds and plan.job.tokens:
        speed += f"; {count_text(plan.job.tokens)} tokens take {duration_text(plan.training_seconds)}"
    if plan.cost:
        speed += f" and cost {money_text(plan.cost)}"
    screen.line(("Speed", "bold"), speed, hang=2)


def memory_bar(parts: Mapping[str, int], capacity: int, width: int) -> list[tuple[str, str]]:
    """Draws the parts to scale. `|` marks the card's size. What does not fit runs on past it."""
    wall = ("|", "bold")
    cells_a_byte = (width - 2) / max(capacity, sum(parts.values()))  # the two walls take a column each
    cells: list[tuple[str, str]] = []
    total = 0
    for name, size in parts.items():
        total += size
        cells += [_PARTS[name]] * (round(total * cells_a_byte) - len(cells))
    edge = round(capacity * cells_a_byte)
    free = [(".", "dim")] * (edge - len(cells))
    overflow = [(letter, "red") for letter, _ in cells[edge:]]
    return [wall, *cells[:edge], *free, wall, *overflow]


def _alternatives(screen: Screen, plan: Plan) -> None:
    if not plan.alternatives:
        return
    fastest_first = sorted(plan.alternatives, key=lambda other: -other.relative_speed)
    rows = []
    for other in fastest_first[:_ALTERNATIVES_SHOWN]:
        changes = ", ".join(
            _short(key, value)
            for key, value in other.change.items()
            if key not in _KEYS_LEFT_OUT_OF_ALTERNATIVES
        )
        rows.append((changes, gib(other.required_bytes), f"{other.relative_speed:.2f}×", other.why))
    screen.line()
    screen.table(("Alternatives", "needs", "speed", "why not"), rows, right=(1, 2), indent=_INDENT)


def _gains(screen: Screen, plan: Plan) -> None:
    rows = [
        (
            " ".join(change_flags(gain.change)),
            gib(gain.required_bytes),
            f"{gain.relative_speed:.2f}×",
            gain.cost,
        )
        for gain in plan.gains
    ]
    if rows:
        screen.line()
        screen.table(("This setup with", "needs", "speed", "cost"), rows, right=(1, 2), indent=_INDENT)


def _short(key: str, value: Any) -> str:
    if key == "activation_checkpointing":
        return {"none": "no checkpointing", "full": "checkpoint all"}.get(value, f"checkpoint {value}")
    if key in _SWITCHES:
        return _SWITCHES[key] if value == SWITCHED_OFF[key] else f"{key.replace('_', ' ')} {value}"
    if key == "loss":
        return f"{value} loss"
    return value if key == "strategy" else f"{key.replace('_', '-')} {spelled(value)}"


def _suggestions(screen: Screen, plan: Plan) -> None:
    if plan.memory is None or plan.memory.has_room:
        return
    aim = "give it room" if plan.memory.verdict is Verdict.TIGHT else "make it fit"
    screen.line()
    if not plan.suggestions:
        screen.line(
            f"No single change was found to {aim}. Try several at once: more GPUs, --mode qlora, a shorter --seq-len."
        )
        return
    screen.line((f"Any one of these would {aim}", "bold"), " (* changes what is trained)")
    for suggestion in plan.suggestions:
        mark = "* " if suggestion.changes_training else "  "
        flags = " ".join(change_flags(suggestion.change)) + " "
        why = f"{suggestion.why} ({gib(suggestion.required_bytes)})"
        screen.line(mark, (flags.ljust(_FLAGS_WIDTH), "bold"), why, hang=len(mark) + _FLAGS_WIDTH)
