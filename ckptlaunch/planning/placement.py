"""One way to place a job's state, and what a few estimates show about all the layouts that have it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

from ckptlaunch.estimate.memory import Memory, estimate_memory
from ckptlaunch.estimate.speed import Speed, estimate_speed
from ckptlaunch.models.resolve import Shapes
from ckptlaunch.planning import standing as bounds
from ckptlaunch.planning.layouts import can_shard_checkpoints, micro_batches, with_micro_batch
from ckptlaunch.planning.pins import Pins
from ckptlaunch.planning.reformulations import Change
from ckptlaunch.planning.rules.obstacles import obstacle
from ckptlaunch.planning.standing import Standing
from ckptlaunch.spec import Layout, Spec

_GATHERING_PHASES = ("save", "resume")  # on the host


class Estimates:
    """Those of one job's layouts, each made once. The alternatives and the reasons ask for many of them again."""

    def __init__(self, pins: Pins, shapes: Shapes) -> None:
        self.pins = pins
        self.shapes = shapes
        self.memories: dict[Layout, tuple[Spec, Memory]] = {}
        self._speeds: dict[Layout, Speed] = {}

    def memory(self, spec: Spec) -> Memory:
        return self.with_memory(spec)[1]

    def with_memory(self, spec: Spec) -> tuple[Spec, Memory]:
        """The job and its memory, with sharded checkpoints if those are open and the host cannot gather whole ones."""
        if (known := self.memories.get(spec.layout)) is None:
            known = spec, estimate_memory(spec, self.shapes)
            if self._may_shard_checkpoints(*known):
                sharded = spec.with_layout(checkpoint_format="sharded")
                self.memories[sharded.layout] = in_parts = sharded, estimate_memory(sharded, self.shapes)
                known = min(known, in_parts, key=lambda each: each[1].host_bytes)
            self.memories[spec.layout] = known
        return known

    def _may_shard_checkpoints(self, spec: Spec, memory: Memory) -> bool:
        if memory.has_room_on_host or spec.layout.checkpoint_format == "sharded":
            return False
        is_short_to_gather = memory.host_bytes in (memory.host_phases[phase] for phase in _GATHERING_PHASES)
        return (
            is_short_to_gather and self.pins.leaves_open("checkpoint_format") and can_shard_checkpoints(spec)
        )

    def speed(self, spec: Spec) -> Speed:
        if (speed := self._speeds.get(spec.layout)) is None:
            speed = self._speeds[spec.layout] = estimate_speed(spec, self.shapes)
        return speed

    def checkpointing(self, spec: Spec, layers: int) -> Spec:
        """The job with this many layers checkpointed, unless checkpointing is pinned."""
        if self.pins.activation_checkpointing is not None:
            return spec
        if layers == 0:
            return spec.with_layout(activation_checkpointing="none")
        if layers == self.shapes.trained.layers or spec.layout.reentrant:  # the Trainer's own takes no count
            return spec.with_layout(activation_checkpointing="full")
        return spec.with_layout(activation_checkpointing=layers)


class Placement:
    """A strategy and an offload, perhaps with reformulations. The micro-batch and the checkpointing are still open."""

    def __init__(self, spec: Spec, estimates: Estimates, plainest: "Placement | None" = None) -> None:
        self.spec = spec
        self._estimates = estimates
        self._shape = estimates.shapes.trained
        self._plainest = plainest
        self._reformulated: dict[tuple[object, ...], Placement | None] = {}
        self._layers_needed: dict[tuple[int, Standing], int] = {}  # by micro-batch
        self._passes_fit: dict[int, bool] = {}

    @cached_property
    def sizes(self) -> list[int]:
        return micro_batches(self.spec, self._estimates.pins)

    @cached_property
    def smallest(self) -> Spec:
        """With every layer checkpointed, at the smallest micro-batch."""
        checkpointed = self._estimates.checkpointing(self.spec, self._shape.layers)
        return with_micro_batch(checkpointed, self._estimates.pins, self.sizes[0])[0]

    @cached_property
    def leanest(self) -> Spec:
        """That, or the same with no accumulation or the other sync if this needs less."""
        memory = self._estimates.memory
        ends = [self.smallest]
        if bounds.is_a_near_miss(memory(self.smallest)):
            ends = with_micro_batch(self.smallest, self._estimates.pins, self.sizes[0])
        if bounds.one_pass_may_need_less(memory(self.smallest), growth=self.sizes[-1] / self.sizes[0]):
            ends.append(with_micro_batch(self.smallest, self._estimates.pins, self.sizes[-1])[0])
        return min(ends, key=lambda spec: bounds.shortfall(memory(spec)))

    @cached_property
    def _state(self) -> tuple[Spec, Memory]:
        """An estimate that shows its state. Neither a reformulation nor offloaded activations change that."""
        if self._plainest:
            return self._plainest._state
        offload = replace(self.spec.layout.offload, activations=False)
        return self._estimates.with_memory(self.smallest.with_layout(offload=offload))

    def state_allows(self, wanted: Standing) -> bool:
        return bounds.state_allows(*self._state, wanted)

    def limit(self, wanted: Standing) -> int:
        return bounds.gpu_limit(self._state[1], wanted)

    def under_each(self, changes: Iterable[Change]) -> Iterator["Placement"]:
        """It under those of some reformulations with which it can work, in the checkpoint format that it needs."""
        for change in changes:
            key = tuple(change.items())
            if key not in self._reformulated:
                self._reformulated[key] = self._under(change)
            if found := self._reformulated[key]:
                yield found

    def _under(self, change: Change) -> "Placement | None":
        shares_more = change["context_parallel"] != self.spec.layout.context_parallel
        if shares_more and not self.spec.layout.uses_fsdp2:
            return None
        changed = self.spec.with_layout(**change, checkpoint_format=self._state[0].layout.checkpoint_format)
        if shares_more and changed.mesh.replicate > 1 and obstacle(changed, self._shape):
            return None
        return Placement(changed, self._estimates, plainest=self)

    def passes_may_fit(self, wanted: Standing) -> bool:
        limit = self.limit(wanted)
        if limit not in self._passes_fit:
            self._passes_fit[limit] = bounds.passes_may_fit(self.smallest, self._shape, self._state[1], limit)
        return self._passes_fit[limit]

    def may_reach(self, wanted: Standing) -> bool:
        """False if no micro-batch and no checkpointing gives it the wanted standing."""
        if not self.passes_may_fit(wanted):
            return False
        memory, limit = self._estimates.memory(self.leanest), self.limit(wanted)
        if bounds.standing(memory) <= wanted:
            return True
        if self._estimates.pins.activation_checkpointing is not None:
            return False
        if memory.required_bytes <= limit:  # so it is the host that is short
            return self.spec.layout.offload.activations  # fewer checkpoints would take less of it
        return bounds.may_fit_with_fewer_layers(self.leanest, self._shape, memory, limit)

    def with_layers_needed(self, spec: Spec, wanted: Standing) -> Spec:
        """One of its layouts, with more layers checkpointed if it has too few for any hope of a standing."""
        if self._estimates.pins.activation_checkpointing is not None:
            return spec
        key = (spec.layout.micro_batch, wanted)
        if (needed := self._layers_needed.get(key)) is None:
            needed = bounds.layers_needed_at_least(spec, self._shape, self._state[1], self.limit(wanted))
            self._layers_needed[key] = needed
        has_enough = needed <= spec.layout.checkpointed_layers(self._shape.layers)
        return spec if has_enough else self._estimates.checkpointing(spec, needed)
