"""FSDP2 (`fully_shard`): the buffers that come and go as each unit is gathered, run and reduced.

An all-gather arrives in one flat *staging buffer*, and the unit's weights are then copied out of it. In
backward, a unit's gradients are copied into one flat *reduce input*, which is reduce-scattered while
backward goes on. So each unit has these moments, and `_Turns` has a method for each:

    before_forward   its weights are copied out of their staging buffer
    forward          it runs, and is then resharded
    before_backward  its weights are copied out again, from the buffer that was prefetched
    backward         it runs, while the unit that runs next is prefetched, and the one that has just run is reduced
    after_backward   it is resharded, and its gradients are copied into the reduce input

The backward peak is the fullest of the last three, over all units. The head is the exception: its `backward` is
part of the loss phase. `estimate.phases` adds up, at each:

    the resident shards of the weights and of the optimizer's state  (`fsdp.footprint`)
    + the gradients of earlier passes and of the units that are done (`fsdp.pass_footprint`)
    + the buffers in this file, with the root and any units that are not resharded (`fsdp.Wrapping.kept_gathered`)
    + the activations that the earlier units saved, and the running unit's own tensors and new gradients

For a block in `backward`, the buffers are usually three: its own whole weights, the staging buffer of the unit
that runs next, and the reduce input of the one that has just run. For the first block, the unit that runs next
is the embeddings. As backward goes on, activations are freed and gradients pile up. So the peak is near the head
when the batch is large, and near the embeddings when it is small.
"""

from typing import Any, Literal, NamedTuple

from ckptlaunch.estimate.strategies import fsdp, replicated
from ckptlaunch.estimate.strategies.footprint import Footprint, FrozenFootprint, PassFootprint, Traffic
from ckptlaunch.estimate.strategies.fsdp import Accumulation, UnitBuffers, Wrapping
from ckptlaunch.estimate.strategies.strategy_settings import StrategySettings
from ckptlaunch.estimate.weights import Weights

_Place = Literal["embeddings", "block", "head"]


class _Unit(NamedTuple):
    """A unit, with what its neighbours add to its turns. "Previous" is in the order of forward."""

    place: _Place
    weights: int  # bytes, whole; 0 if they are in the root
    previous_weights: int
    gather: int  # bytes of the all-gather that starts its forward, which for the first unit may be the root's
    previous_gather: int
    trained: int  # elements of its gradients
    still_reducing: int  # elements of a later unit's gradients, whose reduce-scatter runs beside its backward


class _Turns:
    """The buffers at each moment of a unit's turns, in one pass."""

    def __init__(self, settings: StrategySettings, wrapping: Wrapping, accumulation: Accumulation) -> None:
        self.settings = settings
        self.wrapping = wrapping
        self.accumulation = accumulation
        self.gradient_width = settings.recipe.gradient_width
        # On one rank there is no collective, and so no staging buffer and no prefetch.
        self.has_collectives = settings.shards > 1
        self.gathers_in_backward = self.has_collectives and not settings.strategy.keeps_gathered_weights
        self.casts_to_reduce = settings.reduce_width != self.gradient_width
        # Backward adds in place into whole gradients of its own width. Otherwise it makes new ones.
        self.keeps_gradients = accumulation.finds != "whole gradients" or self.casts_to_reduce

    def buffers(self, unit: _Unit) -> UnitBuffers:
        return UnitBuffers(
            before_forward=self.before_forward(unit),
            forward=self.forward(unit),
            before_backward=self.before_backward(unit),
            backward=self.backward(unit),
            after_backward=self.after_backward(unit),
        )

    def before_forward(self, unit: _Unit) -> int:
        # A staging buffer is freed only once the next unit has been copied out of its own.
        staging_buffers = unit.gather + unit.previous_gather if self.has_collectives else 0
        return unit.weights + staging_buffers

    def forward(self, unit: _Unit) -> int:
        latest_gather = unit.gather or unit.previous_gather  # a head that is in the root gathers nothing
        staging_buffer = latest_gather if self.has_collectives else 0
        return unit.weights + staging_buffer

    def before_backward(self, unit: _Unit) -> int:
        is_gathered_again = self.gathers_in_backward and unit.place != "head"  # the head has only just run
        staging_buffer = unit.weights if is_gathered_again else 0
        return unit.weights + staging_buffer + self._later_reduce_input(unit)

    def backward(self, unit: _Unit) -> int:
        prefetched = self._prefetched(unit) - self.prefetched_late(unit)
        return unit.weights + prefetched + self._later_reduce_input(unit)

    def prefetched_late(self, unit: _Unit) -> int:
        """A head that is wrapped by itself starts to prefetch only after the loss's backward, where its peak is."""
        return self._prefetched(unit) if unit.place == "head" and self.settings.fsdp2_splits_root else 0

    def after_backward(self, unit: _Unit) -> int:
        # The unit's whole weights are gone by now, and so is the later unit's reduce input. Its new gradients
        # were among its own tensors during `backward`, and are counted here from now on.
        new_gradients = self._new_gradients(unit)
        reducing = new_gradients + self._reduce_input(unit) + self._reduce_output(unit, new_gradients)
        # The root counts as gathered throughout, but it is resharded before its own reduction, which is the last.
        resharded_root = self.wrapping.root if unit.place == "embeddings" else 0
        return self._prefetched(unit) + reducing - resharded_root

    def _prefetched(self, unit: _Unit) -> int:
        """The staging buffer of the unit whose backward comes next."""
        return unit.previous_weights if self.gathers_in_backward else 0

    def _later_reduce_input(self, unit: _Unit) -> int:
        """The input of the reduce-scatter that is under way. It is freed when the next one starts."""
        return unit.still_reducing * self.settings.reduce_width if self.accumulation.syncs else 0

    def _new_gradients(self, unit: _Unit) -> int:
        """The whole gradients that the unit's backward made, unless it added into those of an earlier pass."""
        made = 0 if self.accumulation.finds == "whole gradients" else unit.trained * self.gradient_width
        if unit.place == "embeddings" and self.keeps_gradients:
            return made - self.wrapping.head_gradient_in_root  # which the pass's gradients include
        return made

    def _reduce_input(self, unit: _Unit) -> int:
        """The gradients' copy in the width that they are reduced in."""
        # A pass that does not sync makes one only to start an accumulator of another width.
        starts_accumulator = self.accumulation.finds == "nothing" and self.casts_to_reduce
        if self.accumulation.syncs or starts_accumulator:
            return unit.trained * self.settings.reduce_width
        return 0

    def _reduce_output(self, unit: _Unit, new_gradients: int) -> int:
        """What this rank's shard of the reduced gradients, and its cast to the shards' width, add to the peak."""
        if not self.accumulation.syncs or not self.has_collectives:
            return 0
        reduce_width = self.settings.reduce_width
        shard_width = self.settings.recipe.widths.trained
        cast_width = shard_width if shard_width != reduce_width else 0
        output = unit.trained * (reduce_width + cast_width) // self.settings.shards
        # The whole gradients are freed before it is made, all but the last tensor. At either end of the
        # model that tensor is the vocabulary's matrix, which is nearly all of them.
        if unit.place == "block":
            return max(output - new_gradients, 0)
        return output


def _units(wrapping: Wrapping) -> list[tuple[Any, ...]]:
    """The fields of each `_Unit`. Most blocks are alike, so the record is made only for each distinct one."""
    weights = wrapping.gathered
    gathers = [weights[0] or wrapping.root, *weights[1:]]
    places = ["embeddings", *["block"] * (len(weights) - 2), "head"]
    return list(
        zip(
            places,
            weights,
            [0, *weights[:-1]],
            gathers,
            [0, *gathers[:-1]],
            wrapping.trained,
            _still_reducing(wrapping),
            strict=True,
        )
    )


def _still_reducing(wrapping: Wrapping) -> list[int]:
    """For each unit, the elements of the gradients that were handed to a reduce-scatter just before its backward."""
    in_backward_order = []
    elements = 0
    for weights, trained in zip(reversed(wrapping.gathered), reversed(wrapping.trained), strict=True):
        in_backward_order.append(elements)
        if weights or trained:  # a head that is in the root has no hook that would end or start a reduction
            elements = trained
    return in_backward_order[::-1]


def _pass(
    settings: StrategySettings, wrapping: Wrapping, units: list[tuple[Any, ...]], accumulation: Accumulation
) -> PassFootprint:
    turns = _Turns(settings, wrapping, accumulation)
    of_unit = {unit: turns.buffers(_Unit(*unit)) for unit in set(units)}
    return fsdp.pass_footprint(
        settings,
        wrapping,
        accumulation,
        [of_unit[unit] for unit in units],
        whole_width=settings.reduce_width,
        keeps_gradients=turns.keeps_gradients,
    )._replace(prefetched_by_head=turns.prefetched_late(_Unit(*units[-1])))


def footprint(settings: StrategySettings, weights: Weights) -> Footprint:
    root_holds_both_ends = settings.recipe.shape.tied or not settings.fsdp2_splits_root
    wrapping = fsdp.wrap(settings, weights, root_holds_both_ends=root_holds_both_ends)
    units = _units(wrapping)
    passes = [_pass(settings, wrapping, units, accumulation) for accumulation in fsdp.accumulations(settings)]
    return fsdp.footprint(settings, weights, wrapping, passes)


def frozen_footprint(settings: StrategySettings, weights: Weights, *, is_reference: bool) -> FrozenFootprint:
    if not is_reference:
        return replicated.frozen_footprint(settings, weights, is_reference=False)
    # TRL shards a reference as one unit, so all of it is staged and then copied out.
    return fsdp.reference_footprint(settings, weights, gathered=2 * fsdp.whole_bytes(settings, weights))


def traffic(settings: StrategySettings, weights: Weights, passes: int) -> Traffic:
    return fsdp.traffic(settings, weights, passes, wrapped_units=len(weights.units))
