"""The layouts nearest to the chosen one, and why each lost."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ckptlaunch.common.units import gib
from ckptlaunch.planning.layouts import with_micro_batch
from ckptlaunch.planning.search import TIE_MARGIN, Candidate, Search, complexity, fewest_layers
from ckptlaunch.spec import Spec
from ckptlaunch.spec.job_keys import differing_keys
from ckptlaunch.spec.layout import SEARCHED_KEYS


class Alternative(NamedTuple):
    change: dict[str, Any]  # to the plan's job
    fits: bool
    required_bytes: int
    relative_speed: float
    why: str  # it lost


def alternatives(search: Search, chosen: Candidate) -> Iterator[Alternative]:
    others = (*_one_step_away(search, chosen.spec), *_other_strategies(search, chosen.spec))
    for other in others:
        differing = differing_keys(chosen.spec, other.spec)
        speed = chosen.speed.step_seconds / other.speed.step_seconds
        yield Alternative(
            change={key: differing[key] for key in SEARCHED_KEYS if key in differing},
            fits=other.memory.fits,
            required_bytes=other.memory.required_bytes,
            relative_speed=round(speed, 3),
            why=_why_it_lost(other, chosen, speed, search.layers),
        )


def _one_step_away(search: Search, chosen: Spec) -> Iterator[Candidate]:
    """The chosen layout with the opposite checkpointing, the next larger micro-batch, and no offload."""
    layout = chosen.layout
    checkpointed = layout.checkpointed_layers(search.layers)
    if search.pins.activation_checkpointing is None and not fewest_layers(chosen):
        yield search.estimated(search.checkpointing(chosen, 0 if checkpointed else search.layers))
    if larger := next((size for size in search.micro_batches if size > layout.micro_batch), None):
        syncs = with_micro_batch(chosen, search.pins, larger)
        yield search.estimated(syncs[0] if layout.sync_each_batch else syncs[-1])
    if layout.offload:
        for placed in search.placements:
            if placed.layout.strategy is layout.strategy and not placed.layout.offload:
                yield search.fastest([placed]) or search.leanest(placed)


def _other_strategies(search: Search, chosen: Spec) -> Iterator[Candidate]:
    """The best of each other strategy that offloads no more than the chosen layout."""
    offloaded = set(chosen.layout.offload.names)
    rivals = [
        placed
        for placed in search.placements
        if placed.layout.strategy is not chosen.layout.strategy
        and offloaded.issuperset(placed.layout.offload.names)
    ]
    for strategy in dict.fromkeys(placed.layout.strategy for placed in rivals):
        among = [placed for placed in rivals if placed.layout.strategy is strategy]
        yield search.fastest(among) or min(
            map(search.leanest, among), key=lambda each: each.memory.required_bytes
        )


def _why_it_lost(other: Candidate, chosen: Candidate, relative_speed: float, layers: int) -> str:
    if not other.memory.fits_host:
        return f"needs {gib(other.memory.host_bytes)} of host memory"
    if not other.memory.fits:
        return "does not fit"
    if relative_speed < 1 / TIE_MARGIN:
        extra = {part: seconds - chosen.speed.parts[part] for part, seconds in other.speed.parts.items()}
        return f"more {max(extra, key=extra.__getitem__)} time"
    if complexity(other.spec, layers) > complexity(chosen.spec, layers):
        return "as fast, but less simple"
    return "as fast, but less headroom"
