"""The search: of all layouts that keep the job's pins and have room, the fastest, or a simpler one as fast."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ckptlaunch.estimate.memory import Memory, estimate_memory
from ckptlaunch.estimate.speed import Speed, estimate_speed
from ckptlaunch.job.strategies import STRATEGIES, Backend
from ckptlaunch.models.resolve import Shapes
from ckptlaunch.planning.aiming import Try, first_place
from ckptlaunch.planning.layouts import placements, with_micro_batch
from ckptlaunch.planning.pins import Pins
from ckptlaunch.planning.placement import Estimates, Placement
from ckptlaunch.planning.reformulations import Change, rounds, tile_counts
from ckptlaunch.planning.standing import (
    FITTING,
    Standing,
    gpu_limit,
    may_fit_with_fewer_layers,
    shortfall,
    standing,
)
from ckptlaunch.spec import Layout, Spec

TIE_MARGIN = 1.03
_FEW_SIZES = 12  # up to so many micro-batches are each weighed by themselves
_LIBRARY_ON_ONE_GPU = 2  # a sharding library on one GPU is as strange as this many offloads


class Candidate(NamedTuple):
    spec: Spec
    memory: Memory
    speed: Speed


class Complexity(NamedTuple):
    """How far a layout is from the plainest. The earlier field weighs more."""

    context_parallel: int
    is_tiled: bool
    moving_parts: int
    run_fuses_the_loss: bool
    strategy: int  # its place in the table
    checkpointing: int  # none, then all layers, then some of them


class _Preference(NamedTuple):
    """Orders layouts that are as fast as each other. The least wins."""

    simplicity: Complexity
    required_bytes: int
    step_seconds: float
    last_resort: tuple[object, ...] = ()


class _Span(NamedTuple):
    """Layouts that are still to be tried, and that differ only in micro-batch and checkpointing."""

    placed: Placement
    least: Spec  # at the first size, with the least checkpointing
    sizes: Sequence[int]  # from the smallest
    hopes: list[_Preference]  # whichever of them fits is no better than one of these, in any field


def estimated(spec: Spec, shapes: Shapes) -> Candidate:
    return Candidate(spec, estimate_memory(spec, shapes), estimate_speed(spec, shapes))


def complexity(spec: Spec, layers: int) -> Complexity:
    layout = spec.layout
    moving_parts = len(layout.offload.names)
    if spec.machine.gpus == 1 and layout.strategy.is_sharded:
        moving_parts += _LIBRARY_ON_ONE_GPU
    checkpointed = layout.checkpointed_layers(layers)
    return Complexity(
        context_parallel=layout.context_parallel,
        is_tiled=layout.mlp_tiles > 1,
        moving_parts=moving_parts,
        run_fuses_the_loss=spec.fused_loss == "torch",
        strategy=list(STRATEGIES).index(layout.strategy.name),
        checkpointing={0: 0, layers: 1}.get(checkpointed, 1 + checkpointed),
    )


def best_of(candidates: Sequence[Candidate], layers: int) -> Candidate:
    """Of those within the tie margin of the fastest: the simplest, then the one with the most headroom."""
    fastest = min(candidate.speed.step_seconds for candidate in candidates)
    tied = [candidate for candidate in candidates if candidate.speed.step_seconds <= fastest * TIE_MARGIN]
    return min(tied, key=lambda candidate: _preference(candidate, layers))


def _preference(candidate: Candidate, layers: int) -> _Preference:
    layout = candidate.spec.layout
    return _Preference(
        simplicity=complexity(candidate.spec, layers),
        required_bytes=candidate.memory.required_bytes,
        step_seconds=candidate.speed.step_seconds,
        last_resort=(layout.micro_batch, layout.offload.names, layout.sync_each_batch),
    )


def _most_hopeful(spans: Sequence[_Span], found: Sequence[_Preference]) -> int | None:
    """The place of the span that may be the fastest, or else that may win the tie. None if none can."""
    fastest = min((each.step_seconds for each in found), default=math.inf)
    limit = fastest * TIE_MARGIN
    hopes = [(hope, at) for at, span in enumerate(spans) for hope in span.hopes if hope.step_seconds <= limit]
    if not hopes:
        return None
    hope, at = min(hopes, key=lambda each: each[0].step_seconds)
    if hope.step_seconds < fastest:
        return at
    hope, at = min(hopes)
    return at if hope < min(each for each in found if each.step_seconds <= limit) else None


class Search:
    def __init__(self, spec: Spec, pins: Pins, shapes: Shapes, excluded: Mapping[Backend, str]) -> None:
        self.pins = pins
        self.shapes = shapes
        self.layers = shapes.trained.layers
        self.placements = placements(spec, pins, shapes.trained, excluded)
        self.rounds = list(rounds(spec, pins))
        self.estimates = Estimates(pins, shapes)
        self.memory = self.estimates.memory
        self.checkpointing = self.estimates.checkpointing
        self._placements = {spec.layout: Placement(spec, self.estimates) for spec in self.placements}
        self._spans: dict[tuple[Placement, Standing], list[_Span]] = {}
        self._fitting: dict[tuple[Layout, Standing], list[Candidate]] = {}

    def estimated(self, spec: Spec) -> Candidate:
        return Candidate(*self.estimates.with_memory(spec), self.estimates.speed(spec))

    def best(self, among: Sequence[Spec] | None = None, **held: object) -> Candidate:
        """The choice among these placements, or all: the fastest of the best standing, or else the nearest miss.

        `held` gives values to some of the reformulations that are open.
        """
        plainest = [self._placements[spec.layout] for spec in among or self.placements]
        groups = [[each for each in group if held.items() <= each.items()] for group in self.rounds]
        groups = [group for group in groups if group]
        for wanted in FITTING:
            hopeful = [placed for placed in plainest if placed.state_allows(wanted)]
            for group in groups if hopeful else ():
                if found := self._fastest(_under_each(hopeful, group), wanted):
                    return self._with_fewest_tiles(found)
        return self._nearest_miss(plainest, groups)

    def with_room(self) -> Iterator[Spec]:
        """Some layouts that leave the headroom free, if any do. Those that spare the card most come first."""
        changes = [change for group in reversed(self.rounds) for change in reversed(_widest(group))]
        for plainest in reversed(self._placements.values()):
            for placed in plainest.under_each(changes if plainest.state_allows(Standing.ROOM) else ()):
                if placed.passes_may_fit(Standing.ROOM) and self.memory(placed.leanest).has_room:
                    yield placed.leanest

    def _spans_of(self, placed: Placement, wanted: Standing) -> list[_Span]:
        key = (placed, wanted)
        if key not in self._spans:
            self._spans[key] = list(self._new_spans(placed, wanted)) if placed.may_reach(wanted) else []
        return self._spans[key]

    def _new_spans(self, placed: Placement, wanted: Standing) -> Iterator[_Span]:
        fewest = self.checkpointing(placed.smallest, fewest_layers(placed.spec))
        least = placed.with_layers_needed(fewest, wanted)  # and a larger micro-batch needs no fewer
        for sizes in _alike(placed.sizes):
            # Where the smallest has room to spare it is likely to win, so the others' needs can wait.
            if least is not fewest:
                least = placed.with_layers_needed(least.with_layout(micro_batch=sizes[0]), wanted)
            for spec in with_micro_batch(least, self.pins, sizes[0]):
                yield _Span(placed, spec, sizes, [self._first_hope(spec, sizes)])

    def _first_hope(self, least: Spec, sizes: Sequence[int]) -> _Preference:
        """A step takes no longer at a larger micro-batch, or with less checkpointing."""
        simplicity = complexity(least, self.layers)._replace(checkpointing=0)
        return _Preference(simplicity, required_bytes=0, step_seconds=self._seconds_at(least, sizes[-1]))

    def _seconds_at(self, spec: Spec, size: int) -> float:
        resized = spec if size == spec.layout.micro_batch else spec.with_layout(micro_batch=size)
        return self.estimates.speed(resized).step_seconds

    def _fastest(self, among: Sequence[Placement], wanted: Standing) -> Candidate | None:
        """The best candidate that has at least the wanted standing, by branch and bound."""
        spans = [span for placed in among for span in self._spans_of(placed, wanted)]
        fitting: list[Candidate] = []
        preferences: list[_Preference] = []
        while (at := _most_hopeful(spans, preferences)) is not None:
            span = spans.pop(at)
            least = span.placed.with_layers_needed(span.least, wanted)
            if least is not span.least:  # it is slower than was hoped, so it may never need an estimate
                spans.append(_Span(span.placed, least, span.sizes, [self._first_hope(least, span.sizes)]))
                continue
            key = (span.least.layout, wanted)
            if key not in self._fitting:
                self._fitting[key] = self._checkpointed_to_fit(span.least, wanted)
            if found := self._fitting[key]:
                fitting += found
                preferences += [_preference(candidate, self.layers) for candidate in found]
                spans += self._rest_of(span, found)
        return best_of(fitting, self.layers) if fitting else None

    def _rest_of(self, span: _Span, at_first_size: Sequence[Candidate]) -> Iterator[_Span]:
        """A span's larger sizes, in two halves. They need no less memory and checkpointing than its first."""
        middle = (len(span.sizes) + 1) // 2
        for sizes in filter(None, (span.sizes[1:middle], span.sizes[middle:])):
            hopes = [
                _preference(candidate, self.layers)._replace(
                    step_seconds=self._seconds_at(candidate.spec, sizes[-1]), last_resort=()
                )
                for candidate in at_first_size
            ]
            yield _Span(span.placed, span.least.with_layout(micro_batch=sizes[0]), sizes, hopes)

    def _nearest_miss(self, plainest: Sequence[Placement], groups: Sequence[Sequence[Change]]) -> Candidate:
        """The leanest layout. Where the state alone is too large, only the first reformulations are weighed."""

        def distance(spec: Spec) -> tuple[object, ...]:
            return shortfall(self.memory(spec)), complexity(spec, self.layers)

        hopeful = [placed for placed in plainest if placed.state_allows(Standing.IN_MARGIN)]
        tried = _under_each(plainest, groups[0])
        for group in groups[1:]:
            tried += _under_each(hopeful, _widest(group))
        return self.estimated(min((placed.leanest for placed in tried), key=distance))

    def _with_fewest_tiles(self, found: Candidate) -> Candidate:
        """A layout is searched with the most tiles, and then keeps only as many as it needs."""
        spec = found.spec
        if spec.layout.mlp_tiles == 1 or self.pins.has("mlp_tiles"):
            return found
        counts = tile_counts(spec.training.seq_len // spec.layout.context_parallel)
        fewer = (spec.with_layout(mlp_tiles=count) for count in counts)
        return self.estimated(
            next(each for each in fewer if standing(self.memory(each)) <= standing(found.memory))
        )

    def _checkpointed_to_fit(self, least: Spec, wanted: Standing) -> list[Candidate]:
        """The job with the fewest checkpointed layers that reach a standing, and with all, which is simpler."""
        fewest = least.layout.checkpointed_layers(self.layers)
        memory = self.memory(least)
        is_enough = standing(memory) <= wanted
        if self.pins.activation_checkpointing is not None or (is_enough and fewest == 0):
            return [self.estimated(least)] if is_enough else []
        limit = gpu_limit(memory, wanted)
        all_layers = self.checkpointing(least, self.layers)
        full = self.memory(all_layers)
        only_adds_to_the_peak = full.required_bytes > max(limit, memory.required_bytes)
        if not (only_adds_to_the_peak or is_enough):
            if full.required_bytes > limit and not may_fit_with_fewer_layers(
                all_layers, self.shapes.trained, full, limit
            ):
                return []
            fewest = self._fewest_that_fit(least, limit)
        specs = (self.checkpointing(least, fewest), all_layers)
        return [self.estimated(spec) for spec in specs if standing(self.memory(spec)) <= wanted]

    def _fewest_that_fit(self, least: Spec, limit: int) -> int:
        """The fewest checkpointed layers that keep the job within `limit`, or beyond which more do not help."""

        def attempt(count: int) -> Try:
            memory = self.memory(self.checkpointing(least, count))
            excess = memory.required_bytes - limit
            return Try(excess, goes_on=excess > 0 and memory.checkpointing_helps)

        return first_place(least.layout.checkpointed_layers(self.layers), self.layers, attempt)


def _under_each(plainest: Sequence[Placement], changes: Sequence[Change]) -> list[Placement]:
    return [placed for each in plainest for placed in each.under_each(changes)]


def _widest(changes: Sequence[Change]) -> list[Change]:
    """Those of a round's changes that leave each GPU the least of a sequence."""
    return [change for change in changes if change["context_parallel"] == changes[-1]["context_parallel"]]


def _alike(sizes: Sequence[int]) -> list[Sequence[int]]:
    """Groups micro-batches so that, within a group, a larger one needs more memory and no more time.

    A micro-batch of 1 has no padding, and a step of one or two passes holds other gradients than a longer one.
    """
    if len(sizes) <= _FEW_SIZES:
        return [[size] for size in sizes]
    return [sizes[:1], sizes[1:-2], sizes[-2:-1], sizes[-1:]]


def fewest_layers(spec: Spec) -> int:
    """The fewest layers that a layout can checkpoint. Activation offload needs one to move."""
    return 1 if spec.layout.offload.activations else 0
