"""The layouts nearest to the chosen one, and why each lost."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ckptlaunch.common.units import gib, percent
from ckptlaunch.planning.defeats import Defeat, defeat_of
from ckptlaunch.planning.layouts import micro_batches, with_micro_batch
from ckptlaunch.planning.search import Candidate, Search, fewest_layers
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
        yield Alternative(
            change={key: differing[key] for key in SEARCHED_KEYS if key in differing},
            fits=other.memory.fits,
            required_bytes=other.memory.required_bytes,
            relative_speed=round(chosen.speed.step_seconds / other.speed.step_seconds, 3),
            why=_why_it_lost(other, chosen, search.layers),
        )


def with_next_micro_batch(search: Search, chosen: Spec) -> Candidate | None:
    """The chosen layout at the next larger micro-batch, if the search may take one."""
    sizes = micro_batches(chosen, search.pins)
    larger = next((size for size in sizes if size > chosen.layout.micro_batch), None)
    if larger is None:
        return None
    syncs = with_micro_batch(chosen, search.pins, larger)
    return search.estimated(syncs[0] if chosen.layout.sync_each_batch else syncs[-1])


def _one_step_away(search: Search, chosen: Spec) -> Iterator[Candidate]:
    """The chosen layout with the opposite checkpointing, the next larger micro-batch, and no offload."""
    layout = chosen.layout
    checkpointed = layout.checkpointed_layers(search.layers)
    if search.pins.activation_checkpointing is None and not fewest_layers(chosen):
        yield search.estimated(search.checkpointing(chosen, 0 if checkpointed else search.layers))
    if larger := with_next_micro_batch(search, chosen):
        yield larger
    if layout.offload:
        for placed in search.placements:
            if placed.layout.strategy is layout.strategy and not placed.layout.offload:
                yield search.best([placed])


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
        yield search.best([placed for placed in rivals if placed.layout.strategy is strategy])


def _why_it_lost(other: Candidate, chosen: Candidate, layers: int) -> str:
    extra = {part: seconds - chosen.speed.parts[part] for part, seconds in other.speed.parts.items()}
    headroom = percent(other.memory.headroom)
    host_need = f"needs {gib(other.memory.host_bytes)} of host memory"
    fills_the_host = (
        host_need if other.memory.needs_unusual_host else f"under {headroom} headroom on the host"
    )
    return {
        Defeat.GPU: "does not fit",
        Defeat.HOST: host_need,
        Defeat.GPU_HEADROOM: f"under {headroom} headroom",
        Defeat.HOST_HEADROOM: fills_the_host,
        Defeat.CONTEXT: "needs context parallelism",
        Defeat.TILES: "needs tiled MLPs",
        Defeat.SPEED: f"more {max(extra, key=extra.__getitem__)} time",
        Defeat.SIMPLICITY: "as fast, but less simple",
        Defeat.MEMORY: "as fast, but less headroom",
        Defeat.NOTHING: "no better",
    }[defeat_of(other, chosen, layers)]
