"""The search: of all layouts that keep the job's pins and have room, the fastest, or a simpler one as fast."""

import math
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from ckptlaunch.estimate.margin import less_headroom
from ckptlaunch.estimate.memory import Memory, estimate_memory
from ckptlaunch.estimate.speed import Speed, estimate_speed
from ckptlaunch.estimate.verdict import Verdict
from ckptlaunch.job.strategies import STRATEGIES, Backend
from ckptlaunch.models.resolve import Shapes
from ckptlaunch.planning.layouts import micro_batches, placements, with_micro_batch
from ckptlaunch.planning.pins import Pins
from ckptlaunch.spec import Layout, Spec

TIE_MARGIN = 1.03
_FEW_SIZES = 12  # up to so many micro-batches are each weighed by themselves
_FEW_LAYERS = 128  # among more, aiming takes fewer estimates than halving does
_LIBRARY_ON_ONE_GPU = 2  # a sharding library on one GPU is as strange as this many offloads


class Candidate(NamedTuple):
    spec: Spec
    memory: Memory
    speed: Speed


class Complexity(NamedTuple):
    """How far a layout is from the plainest. The earlier field weighs more."""

    moving_parts: int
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

    least: Spec  # at the first size, with the least checkpointing
    sizes: Sequence[int]  # from the smallest
    hopes: list[_Preference]  # whichever of them fits is no better than one of these, in any field


class Standing(IntEnum):
    """How well a layout fits. Any layout beats all of a later standing, however fast they are."""

    ROOM = 0  # it leaves the headroom free
    IN_HOST_HEADROOM = 1  # a full host is no reason to fill the card too
    IN_GPU_HEADROOM = 2
    IN_MARGIN = 3  # it fits only if the allocator has less slack than is allowed for
    SHORT_OF_HOST = 4  # and of nothing else
    SHORT_OF_GPU = 5


def standing(memory: Memory) -> Standing:
    if memory.has_room:
        return Standing.ROOM
    if memory.fits:
        return Standing.IN_HOST_HEADROOM if memory.has_room_on_gpu else Standing.IN_GPU_HEADROOM
    if memory.verdict is Verdict.TIGHT:
        return Standing.IN_MARGIN
    return Standing.SHORT_OF_HOST if memory.fits_gpu else Standing.SHORT_OF_GPU


def estimated(spec: Spec, shapes: Shapes) -> Candidate:
    return Candidate(spec, estimate_memory(spec, shapes), estimate_speed(spec, shapes))


def complexity(spec: Spec, layers: int) -> Complexity:
    layout = spec.layout
    moving_parts = len(layout.offload.names)
    if spec.machine.gpus == 1 and layout.strategy.is_sharded:
        moving_parts += _LIBRARY_ON_ONE_GPU
    checkpointed = layout.checkpointed_layers(layers)
    return Complexity(
        moving_parts=moving_parts,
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
        self.micro_batches = micro_batches(spec, pins)
        # The alternatives and the reasons search parts of the space again.
        self._memories: dict[Layout, Memory] = {}
        self._speeds: dict[Layout, Speed] = {}
        self._spans: dict[Layout, list[_Span]] = {}  # by placement
        self._fitting: dict[tuple[Layout, Standing], list[Candidate]] = {}

    def estimated(self, spec: Spec) -> Candidate:
        return Candidate(spec, self._memory(spec), self._speed(spec))

    def checkpointing(self, spec: Spec, layers: int) -> Spec:
        """The job with this many layers checkpointed, unless checkpointing is pinned."""
        if self.pins.activation_checkpointing is not None:
            return spec
        if layers == 0:
            return spec.with_layout(activation_checkpointing="none")
        if layers == self.layers or spec.layout.reentrant:  # the Trainer's own takes no count
            return spec.with_layout(activation_checkpointing="full")
        return spec.with_layout(activation_checkpointing=layers)

    def best(self, among: Sequence[Spec] | None = None) -> Candidate:
        """The choice among these placements, or all: the fastest of the best standing, or else the nearest miss."""
        among = among or self.placements
        for wanted in (Standing.ROOM, Standing.IN_HOST_HEADROOM, Standing.IN_GPU_HEADROOM):
            if found := self._fastest(among, wanted):
                return found
        return self._nearest_miss(among)

    def any_with_room(self) -> Candidate | None:
        """Some candidate that leaves the headroom free, found without looking for the fastest."""
        return next((found for found in map(self._leanest, self.placements) if found.memory.has_room), None)

    def _memory(self, spec: Spec) -> Memory:
        if (memory := self._memories.get(spec.layout)) is None:
            memory = self._memories[spec.layout] = estimate_memory(spec, self.shapes)
        return memory

    def _speed(self, spec: Spec) -> Speed:
        if (speed := self._speeds.get(spec.layout)) is None:
            speed = self._speeds[spec.layout] = estimate_speed(spec, self.shapes)
        return speed

    def _spans_of(self, placed: Spec) -> list[_Span]:
        if placed.layout not in self._spans:
            least = self.checkpointing(placed, fewest_layers(placed))
            self._spans[placed.layout] = [
                _Span(spec, sizes, [self._first_hope(spec, sizes)])
                for sizes in _alike(self.micro_batches)
                for spec in with_micro_batch(least, self.pins, sizes[0])
            ]
        return self._spans[placed.layout]

    def _first_hope(self, least: Spec, sizes: Sequence[int]) -> _Preference:
        """A step takes no longer at a larger micro-batch, or with less checkpointing."""
        simplicity = complexity(least, self.layers)._replace(checkpointing=0)
        return _Preference(simplicity, required_bytes=0, step_seconds=self._seconds_at(least, sizes[-1]))

    def _seconds_at(self, spec: Spec, size: int) -> float:
        resized = spec if size == spec.layout.micro_batch else spec.with_layout(micro_batch=size)
        return self._speed(resized).step_seconds

    def _fastest(self, among: Sequence[Spec], wanted: Standing) -> Candidate | None:
        """The best candidate that has at least the wanted standing, by branch and bound."""
        spans = [span for placed in among for span in self._spans_of(placed)]
        fitting: list[Candidate] = []
        preferences: list[_Preference] = []
        while (at := _most_hopeful(spans, preferences)) is not None:
            span = spans.pop(at)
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
            yield _Span(span.least.with_layout(micro_batch=sizes[0]), sizes, hopes)

    def _leanest(self, placed: Spec) -> Candidate:
        """A placement with every layer checkpointed, at the smallest micro-batch or with no accumulation."""
        sizes = dict.fromkeys((self.micro_batches[0], self.micro_batches[-1]))
        checkpointed = self.checkpointing(placed, self.layers)
        ends = (with_micro_batch(checkpointed, self.pins, size)[0] for size in sizes)
        return self.estimated(min(ends, key=lambda spec: _shortfall(self._memory(spec))))

    def _nearest_miss(self, among: Sequence[Spec]) -> Candidate:
        leanest = map(self._leanest, among)
        return min(leanest, key=lambda found: (_shortfall(found.memory), complexity(found.spec, self.layers)))

    def _checkpointed_to_fit(self, least: Spec, wanted: Standing) -> list[Candidate]:
        """The job with the fewest checkpointed layers that reach a standing, and with all, which is simpler."""
        fewest = fewest_layers(least)
        memory = self._memory(least)
        is_enough = standing(memory) <= wanted
        if self.pins.activation_checkpointing is not None or (is_enough and fewest == 0):
            return [self.estimated(least)] if is_enough else []
        limit = memory.capacity_bytes
        if wanted < Standing.IN_GPU_HEADROOM:
            limit = less_headroom(limit, memory.headroom)
        all_layers = self.checkpointing(least, self.layers)
        full = self._memory(all_layers)
        only_adds_to_the_peak = full.required_bytes > max(limit, memory.required_bytes)
        if not only_adds_to_the_peak:
            # Leaving the last blocks out could save one block's recomputation at most.
            recomputation = full.parts.get("temporaries", 0)
            if full.required_bytes - recomputation > limit:
                return []
            fewest = self._bisect_layers(least, fewest, limit)
        specs = (self.checkpointing(least, fewest), all_layers)
        return [self.estimated(spec) for spec in specs if standing(self._memory(spec)) <= wanted]

    def _bisect_layers(self, spec: Spec, low: int, limit: int) -> int:
        """The fewest checkpointed layers that keep the job within `limit`, or beyond which more do not help."""
        high = self.layers
        excess: dict[int, int] = {}  # over the limit, at each count that was tried
        while low < high:
            count = (low + high) // 2
            if (
                self.layers > _FEW_LAYERS
                and (aim := _crossing(excess)) is not None
                and low - 1 <= aim <= high
            ):
                count = min(max(aim, low), high - 1)
            memory = self._memory(self.checkpointing(spec, count))
            excess[count] = memory.required_bytes - limit
            if excess[count] > 0 and memory.checkpointing_helps:
                low = count + 1
            else:
                high = count
        return low


def _crossing(excess: Mapping[int, int]) -> int | None:
    """Where the line through the last two tries falls to zero, if it falls."""
    if len(excess) < 2:
        return None
    (one, at_one), (other, at_other) = list(excess.items())[-2:]
    slope = (at_other - at_one) / (other - one)
    return math.ceil(other - at_other / slope) if slope < 0 else None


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


def _shortfall(memory: Memory) -> tuple[Standing, int]:
    """Orders by standing, and then by the memory that is short."""
    place = standing(memory)
    return place, memory.host_bytes if place is Standing.SHORT_OF_HOST else memory.required_bytes
