"""Which strategies a hand-written Accelerator loop may be given."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ckptlaunch.common.errors import InputError
from ckptlaunch.job.strategies import Backend, Strategy, leanest_strategy
from ckptlaunch.planning.pins import Pins
from ckptlaunch.spec import Spec

if TYPE_CHECKING:
    from ckptlaunch.libraries.loop_hazards import Hazard

_MOST_LINES = 5


def is_asked_to_shard(spec: Spec, pins: Pins) -> bool:
    return bool(pins.strategy or pins.backend or spec.layout.offload.moves_state)


def safe_for_loop(spec: Spec, pins: Pins, strategies: list[Strategy]) -> list[Strategy]:
    """Those of some strategies under which the loop trains and saves as it does unsharded.

    Where the user asks for sharding, only what is certain to go wrong rules a strategy out. Otherwise any doubt does,
    and so does DeepSpeed, which takes over the loop's step and its clipping.
    """
    if not is_asked_to_shard(spec, pins):
        may_shard = why_loop_stays_whole(spec, pins) is None
        return [each for each in strategies if not each.is_sharded or (may_shard and each.uses_fsdp)]
    safe = [each for each in strategies if not _certain(pins, each)]
    can_be_what_is_asked = any(each.is_sharded for each in safe) or not any(
        each.is_sharded for each in strategies
    )
    if can_be_what_is_asked:
        return safe
    strategy = next(each for each in strategies if each.is_sharded)
    lines = [f"  {hazard.what}. {hazard.fix}." for hazard in _certain(pins, strategy)[:_MOST_LINES]]
    heading = (
        f"This loop cannot run under {strategy.name} as it is. Change these lines, or leave sharding open:"
    )
    raise InputError("\n".join([heading, *lines]))


def why_loop_stays_whole(spec: Spec, pins: Pins) -> str | None:
    """Why the planner may not shard a loop of its own accord. None if it may."""
    fsdp = leanest_strategy(Backend.FSDP)
    if not spec.training.uses_accelerate:
        return "the script does not train through accelerate"
    if hazard := next((hazard for hazard in pins.hazards if hazard.applies_to(fsdp)), None):
        return hazard.what
    if spec.layout.fsdp_version == 1:
        return "FSDP1 would flatten the loop's weights"
    as_loaded = spec.with_layout(dtype=pins.dtype or spec.layout.dtype)
    would_upcast = as_loaded.with_layout(strategy=fsdp).master_weights and not as_loaded.master_weights
    if pins.dtype and would_upcast and not pins.master_weights:
        return f"FSDP would train the loop's {pins.dtype} weights in fp32"
    return None


def loop_warnings(spec: Spec, pins: Pins) -> Iterator[str]:
    """The doubts that the user's own choice of a strategy has overruled."""
    strategy = spec.layout.strategy
    for hazard in [hazard for hazard in pins.hazards if hazard.applies_to(strategy)][:_MOST_LINES]:
        yield f"{hazard.what}, which is not known to work under {strategy.name}. {hazard.fix}."


def _certain(pins: Pins, strategy: Strategy) -> list["Hazard"]:
    return [hazard for hazard in pins.hazards if hazard.is_certain and hazard.applies_to(strategy)]
