"""Plan a script that is not wholly understood, without taking away any of its own savings.

What is not understood may need any amount of memory. So the script's own setup stands if the part that is
understood leaves it room, and otherwise the planner only makes it leaner.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from ckptlaunch.common.errors import InputError
from ckptlaunch.estimate.memory import Memory
from ckptlaunch.job.origin import Origin
from ckptlaunch.planning.layouts import micro_batches
from ckptlaunch.planning.pins import Pins
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.request import Request
from ckptlaunch.planning.resolution import Resolution

_AS_THE_SCRIPT_HAS_IT = "as the script runs by itself, since not all of it is understood"
_LEAVES_MOST_ROOM = "it leaves the most room for what is not understood"
_OWN_IS_TOO_LARGE = "a larger one, up to the script's own, would leave too little room"
# A retry may switch these on whatever the script does. Another split may change what it trains.
_SAVE_WITHOUT_HARM = ("activation_checkpointing", "offload")
# The first steps differ in sharding and in accumulation. Each later one fits if the one before it does.
_UNORDERED_STEPS = 8
_LAST_STEPS_COMPARED = 32  # for the leanest miss


class _Choice(NamedTuple):
    value: Any
    origin: Origin
    reason: str


def plan_carefully(
    request: Request,
    resolution: Resolution,
    plan: Callable[[Request], Plan],
    memory_of: Callable[[Request], Memory],
) -> Plan:
    """The first of the script's own setup and ever leaner ones that has room, else that fits, else the leanest.

    `memory_of` gives the memory of a request's plan, without the cost of its reasons and suggestions.
    """
    steps = list(_ever_leaner(request, resolution))

    @cache
    def memory(step: int) -> Memory | None:
        try:
            return memory_of(_pinned(request, steps[step]))
        except InputError:  # the user's own pins rule this one out
            return None

    def first(is_enough: Callable[[Memory], bool]) -> int | None:
        def holds(step: int) -> bool:
            found = memory(step)
            return found is not None and is_enough(found)

        early = next(filter(holds, range(min(len(steps), _UNORDERED_STEPS))), None)
        if early is not None or not holds(len(steps) - 1):
            return early
        return bisect_left(range(len(steps)), True, lo=_UNORDERED_STEPS, key=holds)

    step = first(lambda found: found.has_room)
    if step is None:
        step = first(lambda found: found.fits)
    if step is None:
        # A miss that is short of host memory need not use less of the card at a smaller micro-batch.
        tried = sorted({*range(len(steps))[:_UNORDERED_STEPS], *range(len(steps))[-_LAST_STEPS_COMPARED:]})
        needs = {each: miss.required_bytes for each in tried if (miss := memory(each))}
        step = min(needs, key=needs.__getitem__, default=None)
    if step is None:
        return plan(request)
    choices = steps[step]
    found = plan(_pinned(request, choices))
    reasons = {key: choice.reason for key, choice in choices.items() if key in found.reasons}
    kept = tuple(key for key in _SAVE_WITHOUT_HARM if key in choices)
    return replace(found, reasons={**found.reasons, **reasons}, kept_for_care=kept)


def _pinned(request: Request, choices: Mapping[str, _Choice]) -> Request:
    for key, choice in choices.items():
        request = request.with_values({key: choice.value}, choice.origin)
    return request


def takes_savings_away(request: Request, pins: Pins) -> bool:
    """Whether these pins checkpoint less than the script does, or raise its micro-batch."""
    own = {key: value for key, (value, _) in request.scripts_own_settings.items()}
    checkpoints_less = own["activation_checkpointing"] != "none" and pins.activation_checkpointing != "full"
    return checkpoints_less or (pins.micro_batch or 0) > own.get("micro_batch", pins.micro_batch or 0)


def _ever_leaner(request: Request, resolution: Resolution) -> Iterator[dict[str, _Choice]]:
    """Values for those keys that the user has left open."""
    pins = resolution.pins
    own = {
        key: _Choice(*setting, _AS_THE_SCRIPT_HAS_IT) for key, setting in request.scripts_own_settings.items()
    }
    sizes = _micro_batches(own, resolution)
    checkpointing = leanest = {}
    if pins.activation_checkpointing is None:
        checkpointing = leanest = {"activation_checkpointing": own["activation_checkpointing"]}
        if own["activation_checkpointing"].value != "full":
            leanest = {"activation_checkpointing": _Choice("full", Origin.PLANNER, _LEAVES_MOST_ROOM)}

    yield sizes[0] | checkpointing | _unsharded(resolution)
    for size in sizes:
        yield size | leanest


def _micro_batches(own: Mapping[str, _Choice], resolution: Resolution) -> list[dict[str, _Choice]]:
    """The micro-batches from the script's own down, or one empty choice if the split is not ours to choose."""
    if resolution.pins.pins_the_split or "micro_batch" not in own:
        return [{}]
    largest = own["micro_batch"]
    sizes = (size for size in reversed(micro_batches(resolution.spec, Pins())) if size <= largest.value)
    return [
        {
            "micro_batch": largest
            if size == largest.value
            else _Choice(size, Origin.PLANNER, _OWN_IS_TOO_LARGE)
        }
        for size in sizes
    ]


def _unsharded(resolution: Resolution) -> dict[str, _Choice]:
    pins, choices = resolution.pins, {}
    if pins.offload is None:
        choices["offload"] = _Choice((), Origin.SCRIPT_DEFAULT, _AS_THE_SCRIPT_HAS_IT)
    if pins.strategy is None and pins.backend is None:
        plainest = resolution.spec.layout.strategy.name
        choices["strategy"] = _Choice(plainest, Origin.SCRIPT_DEFAULT, _AS_THE_SCRIPT_HAS_IT)
    return choices
