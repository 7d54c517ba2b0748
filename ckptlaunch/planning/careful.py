"""Plan a script that is not wholly understood, without taking away any of its own savings.

What is not understood may need any amount of memory. So the script's own setup stands if the part that is
understood leaves it room, and otherwise the planner only makes it leaner.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ckptlaunch.common.errors import InputError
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


class _Choice(NamedTuple):
    value: Any
    origin: Origin
    reason: str


def plan_carefully(request: Request, resolution: Resolution, plan: Callable[[Request], Plan]) -> Plan:
    """The first of the script's own setup and ever leaner ones that has room, else that fits, else the leanest."""
    misses = []
    for choices in _ever_leaner(request, resolution):
        pinned = request
        for key, choice in choices.items():
            pinned = pinned.with_values({key: choice.value}, choice.origin)
        with contextlib.suppress(InputError):  # the user's own pins rule this one out
            found = plan(pinned)
            reasons = {key: choice.reason for key, choice in choices.items() if key in found.reasons}
            kept = tuple(key for key in _SAVE_WITHOUT_HARM if key in choices)
            found = replace(found, reasons={**found.reasons, **reasons}, kept_for_care=kept)
            if found.estimated().memory.has_room:
                return found
            misses.append(found)
    if not misses:
        return plan(request)
    if tight := next((miss for miss in misses if miss.fits), None):
        return tight
    return min(misses, key=lambda miss: miss.estimated().memory.required_bytes)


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
