"""Turn a unit's logs at three lengths into one record that holds for any length."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckptlaunch.models.trace_protocol import (
    Call,
    CallBackward,
    Curve,
    Event,
    Glue,
    GlueWork,
    Piece,
    Unit,
    parabola,
)
from ckptlaunch.weightless.unit_log import Entry, Log, Pass, Seen


class UnevenError(Exception):
    def __init__(self) -> None:
        super().__init__("it calls its layers a different number of times at each length")


@dataclass
class _Stretch:
    """Glue at one length. Each site has the live bytes after each tensor that it made."""

    levels: dict[object, list[int]] = field(default_factory=lambda: defaultdict(list))
    bare_levels: dict[object, list[int]] = field(default_factory=lambda: defaultdict(list))
    level: int = 0
    bare_level: int = 0
    saves: bool = False


class _Reader:
    """Splits one log into stretches of glue, each with the entry that ends it."""

    def __init__(self, log: Log) -> None:
        self.numbers = _numbers(log)
        self._sizes: dict[int, int] = {}
        self._holds: Counter[int] = Counter()
        self._level = self._bare_level = 0
        self.forward = list(self._read(log.forward))
        self.backward = list(self._read(log.backward))

    def number(self, storage_id: int | None) -> int | None:
        return None if storage_id is None else self.numbers[storage_id]

    def _read(self, logged: Pass) -> Iterator[tuple[_Stretch, Entry | None]]:
        stretch = _Stretch()
        for entry in [*logged.entries, None]:
            if entry and entry.what not in ("call", "gradient") and entry.id not in self.numbers:
                self._add(stretch, entry)
            elif entry is None or self._changes_a_hold(entry):
                stretch.level, stretch.bare_level = self._level, self._bare_level
                yield stretch, entry
                stretch = _Stretch()

    def _changes_a_hold(self, entry: Entry) -> bool:
        """Of the times that a numbered tensor is saved, only the first and the last release matter."""
        if entry.what == "save":
            self._holds[entry.id] += 1
            return self._holds[entry.id] == 1
        if entry.what == "release":
            self._holds[entry.id] -= 1
            return self._holds[entry.id] == 0
        return True

    def _add(self, stretch: _Stretch, entry: Entry) -> None:
        if entry.what == "make":
            self._sizes[entry.id] = entry.size
            self._holds[entry.id] = 1
            self._level += entry.size
            self._bare_level += entry.size
            if entry.site is not None:
                stretch.levels[entry.site].append(self._level)
                stretch.bare_levels[entry.site].append(self._bare_level)
        elif entry.what == "save":
            self._holds[entry.id] += 1
            stretch.saves = True
        else:
            size = self._sizes[entry.id]
            self._holds[entry.id] -= 1
            if entry.what == "drop":
                self._bare_level -= size
            if self._holds[entry.id] == 0:
                self._level -= size


def _numbers(log: Log) -> dict[int, int]:
    """Numbers the storages that cross the edge of the unit or of a known part, alike at every length."""
    ids = [0, log.output and log.output.id, log.output_gradient, log.input_gradient]
    for call in log.calls:
        ids += [*(seen.id for seen in call.inputs), call.output.id, call.gradient, *call.input_gradients]
    distinct = dict.fromkeys(each for each in ids if each is not None)
    return {storage_id: number for number, storage_id in enumerate(distinct)}


def condensed(logs: Sequence[Log]) -> Unit:
    readers = [_Reader(log) for log in logs]
    log, reader = logs[0], readers[0]
    backwards: dict[int, CallBackward] = {}
    waiting: list[Any] = []
    for step in _steps(readers, [each.backward for each in readers], in_backward=True):
        if isinstance(step, int):
            call = log.calls[step]
            backwards[step] = CallBackward(
                before=waiting,
                gradient=reader.number(call.gradient),
                is_last_use=_ends_its_gradient(log, step),
                input_gradients=list(map(reader.number, call.input_gradients)),
            )
            waiting = []
        else:
            waiting.append(step)

    def call_step(index: int) -> Call:
        calls = [each.calls[index] for each in logs]
        return Call(
            step="call",
            part=calls[0].part,
            inputs=[_piece(reader, seen) for seen in zip(*(call.inputs for call in calls), strict=True)],
            output=_piece(reader, [call.output for call in calls]),
            backward=backwards.get(index),
        )

    forward = _steps(readers, [each.forward for each in readers], in_backward=False)
    return Unit(
        input=_piece(reader, [each.input for each in logs if each.input]) if log.input else None,
        output=_piece(reader, [each.output for each in logs if each.output]),
        forward=[call_step(step) if isinstance(step, int) else step for step in forward],
        output_gradient=reader.number(log.output_gradient),
        backward_end=waiting,
        input_gradient=reader.number(log.input_gradient),
        forward_work=_work([each.forward for each in logs], readers),
        backward_work=_work([each.backward for each in logs], readers),
    )


def _ends_its_gradient(log: Log, index: int) -> bool:
    """Whether the gradient that a call gets is freed before anything else is made."""
    entries = log.backward.entries
    for entry in entries[entries.index(Entry("call", index)) + 1 :]:
        if entry.what in ("make", "call"):
            return False
        if entry == Entry("drop", log.calls[index].gradient or 0):
            return True
    return False


def _steps(
    readers: Sequence[_Reader], passes: Sequence[list[tuple[_Stretch, Entry | None]]], *, in_backward: bool
) -> Iterator[Glue | Event | int]:
    """The steps of one pass. A call is given as its index."""
    outlines = [
        [_outline(reader, end) for _, end in each] for reader, each in zip(readers, passes, strict=True)
    ]
    if any(outline != outlines[0] for outline in outlines):
        raise UnevenError
    previous = None
    for (what, number), *at_lengths in zip(outlines[0], *passes, strict=True):
        glue = _glue([stretch for stretch, _ in at_lengths], in_backward=in_backward)
        levels = glue["level"], glue["bare_level"]
        if glue["peaks"] or glue["saves"] or levels != previous:
            yield glue
        previous = levels
        if what == "call":
            yield number
        elif what in ("make", "gradient"):
            yield Event(step=what, id=number, size=[end.size for _, end in at_lengths])
        elif what != "end":
            yield Event(step=what, id=number)


def _outline(reader: _Reader, entry: Entry | None) -> tuple[Any, int]:
    if entry is None:
        return "end", 0
    return entry.what, entry.id if entry.what in ("call", "gradient") else reader.numbers[entry.id]


def _glue(stretches: Sequence[_Stretch], *, in_backward: bool) -> Glue:
    return Glue(
        step="glue",
        peaks=_peaks([stretch.levels for stretch in stretches]),
        level=[stretch.level for stretch in stretches],
        bare_peaks=[] if in_backward else _peaks([stretch.bare_levels for stretch in stretches]),
        bare_level=[] if in_backward else [stretch.bare_level for stretch in stretches],
        saves=stretches[0].saves,
    )


def _peaks(by_site: Sequence[dict[object, list[int]]]) -> list[Curve]:
    """The levels that are the highest at some length and batch."""
    curves: list[Curve] = []
    for site in by_site[0]:
        levels = [each[site] for each in by_site if site in each]
        if len(levels) < len(by_site):
            continue
        if all(len(each) == len(levels[0]) for each in levels):
            curves += map(list, zip(*levels, strict=True))
        else:  # it is in a loop over the sequence
            curves.append([max(each) for each in levels])
    highest: list[Curve] = []
    for curve in sorted(curves, key=lambda each: each[::-1], reverse=True):
        if not any(_is_below(curve, other) for other in highest):
            highest.append(curve)
    return highest


def _is_below(curve: Curve, other: Curve) -> bool:
    return all(low <= high for low, high in zip(parabola(curve), parabola(other), strict=True))


def _piece(reader: _Reader, seen: Sequence[Seen]) -> Piece:
    first = seen[0]
    numel = [each.numel for each in seen]
    return Piece(id=reader.number(first.id), numel=numel, width=first.width, needs_grad=first.needs_grad)


def _work(passes: Sequence[Pass], readers: Sequence[_Reader]) -> GlueWork:
    """The work of the glue. The replay counts the making of a numbered tensor itself."""
    numbered = [
        [entry.size for entry in each.entries if entry.what == "make" and entry.id in reader.numbers]
        for each, reader in zip(passes, readers, strict=True)
    ]
    pairs = list(zip(passes, numbered, strict=True))
    return GlueWork(
        half_flops=[each.work["half_flops"] for each in passes],
        single_flops=[each.work["single_flops"] for each in passes],
        attention_flops=[each.work["attention_flops"] for each in passes],
        written=[max(each.work["written"] - sum(sizes), 0) for each, sizes in pairs],
        kernels=[each.work["kernels"] - len(sizes) for each, sizes in pairs],
    )
