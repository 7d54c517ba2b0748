"""The search: of all layouts that keep the job's pins and fit, the fastest, or a simpler one as fast."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ckptlaunch.estimate.memory import Memory, estimate_memory
from ckptlaunch.estimate.speed import Speed, estimate_speed
from ckptlaunch.job.strategies import STRATEGIES, Backend
from ckptlaunch.models.resolve import Shapes
from ckptlaunch.planning.layouts import micro_batches, placements, with_micro_batch
from ckptlaunch.planning.pins import Pins
from ckptlaunch.spec import Layout, Spec

TIE_MARGIN = 1.03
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

    def preference(candidate: Candidate) -> tuple[object, ...]:
        layout = candidate.spec.layout
        last_resort = (layout.micro_batch, layout.offload.names, layout.sync_each_batch)
        simplicity = complexity(candidate.spec, layers)
        return simplicity, candidate.memory.required_bytes, candidate.speed.step_seconds, last_resort

    return min(tied, key=preference)


class Search:
    def __init__(self, spec: Spec, pins: Pins, shapes: Shapes, excluded: Mapping[Backend, str]) -> None:
        self.pins = pins
        self.shapes = shapes
        self.layers = shapes.trained.layers
        self.placements = placements(spec, pins, excluded)
        self.micro_batches = micro_batches(spec, pins)
        self._fitting: dict[Layout, list[Candidate]] = {}  # the alternatives search parts of the space again

    def estimated(self, spec: Spec) -> Candidate:
        return estimated(spec, self.shapes)

    def checkpointing(self, spec: Spec, layers: int) -> Spec:
        """The job with this many layers checkpointed, unless checkpointing is pinned."""
        if self.pins.activation_checkpointing is not None:
            return spec
        if layers == 0:
            return spec.with_layout(activation_checkpointing="none")
        if layers == self.layers or spec.layout.reentrant:  # the Trainer's own takes no count
            return spec.with_layout(activation_checkpointing="full")
        return spec.with_layout(activation_checkpointing=layers)

    def fastest(self, among: Iterable[Spec] | None = None) -> Candidate | None:
        """The best candidate that fits, under these placements or any."""
        options = [
            spec
            for placed in among or self.placements
            for size in self.micro_batches
            for spec in with_micro_batch(placed, self.pins, size)
        ]
        fitting: list[Candidate] = []
        fastest = math.inf
        for bound, spec in sorted(map(self._with_least_seconds, options), key=lambda pair: pair[0]):
            if bound > fastest * TIE_MARGIN:
                break
            if spec.layout not in self._fitting:
                self._fitting[spec.layout] = self._checkpointed_to_fit(spec)
            fitting += self._fitting[spec.layout]
            fastest = min((candidate.speed.step_seconds for candidate in fitting), default=math.inf)
        return best_of(fitting, self.layers) if fitting else None

    def leanest(self, placed: Spec) -> Candidate:
        """A placement with every layer checkpointed, at the smallest micro-batch or with no accumulation."""
        sizes = dict.fromkeys((self.micro_batches[0], self.micro_batches[-1]))
        ends = (with_micro_batch(placed, self.pins, size)[0] for size in sizes)
        return min((self.estimated(self.checkpointing(spec, self.layers)) for spec in ends), key=_shortfall)

    def any_fit(self) -> Candidate | None:
        """Some candidate that fits, found without looking for the fastest."""
        return next((found for found in map(self.leanest, self.placements) if found.memory.fits), None)

    def nearest_miss(self) -> Candidate:
        leanest = map(self.leanest, self.placements)
        return min(leanest, key=lambda found: (_shortfall(found), complexity(found.spec, self.layers)))

    def _with_least_seconds(self, spec: Spec) -> tuple[float, Spec]:
        """Checkpointing only slows a step down, so the time with the least of it is a bound."""
        least = self.checkpointing(spec, fewest_layers(spec))
        return estimate_speed(least, self.shapes).step_seconds, spec

    def _checkpointed_to_fit(self, spec: Spec) -> list[Candidate]:
        """The job with the fewest checkpointed layers that fit, and with all of them, which is simpler."""
        fewest = fewest_layers(spec)
        least = self.checkpointing(spec, fewest)
        memory = estimate_memory(least, self.shapes)
        if self.pins.activation_checkpointing is not None or (memory.fits and fewest == 0):
            return [Candidate(least, memory, estimate_speed(least, self.shapes))] if memory.fits else []
        full = self.estimated(self.checkpointing(spec, self.layers))
        only_adds_to_the_peak = (
            not full.memory.fits_gpu and full.memory.required_bytes > memory.required_bytes
        )
        if not only_adds_to_the_peak:
            # Leaving the last blocks out could save one block's recomputation at most.
            recomputation = full.memory.parts.get("temporaries", 0)
            if full.memory.required_bytes - recomputation > full.memory.capacity_bytes:
                return []
            fewest = self._bisect_layers(spec, fewest)
        partial = self.estimated(self.checkpointing(spec, fewest))
        return [candidate for candidate in (partial, full) if candidate.memory.fits]

    def _bisect_layers(self, spec: Spec, low: int) -> int:
        """The fewest checkpointed layers with which the job fits, or beyond which more do not help."""
        high = self.layers
        while low < high:
            middle = (low + high) // 2
            memory = estimate_memory(self.checkpointing(spec, middle), self.shapes)
            if not memory.fits_gpu and memory.checkpointing_helps:
                low = middle + 1
            else:
                high = middle
        return low


def fewest_layers(spec: Spec) -> int:
    """The fewest layers that a layout can checkpoint. Activation offload needs one to move."""
    return 1 if spec.layout.offload.activations else 0


def _shortfall(candidate: Candidate) -> tuple[int, int]:
    """Orders those that fit first, then those short of host memory alone, then the rest."""
    memory = candidate.memory
    if memory.fits:
        return 0, memory.required_bytes
    if memory.fits_gpu:
        return 1, memory.host_bytes
    return 2, memory.required_bytes
