"""Why one candidate lost to the chosen one. The reasons and the alternatives both say it from here."""

from enum import Enum, auto

from ckptlaunch.planning.search import TIE_MARGIN, Candidate, complexity
from ckptlaunch.planning.standing import standing


class Defeat(Enum):
    """The search's comparisons, in the order in which it makes them."""

    GPU = auto()  # it needs more than the card has
    HOST = auto()
    GPU_HEADROOM = auto()  # it fits, but without the headroom that the chosen one leaves
    HOST_HEADROOM = auto()
    CONTEXT = auto()  # it has room only with context parallelism, which the chosen one does without
    TILES = auto()
    SPEED = auto()
    SIMPLICITY = auto()
    MEMORY = auto()
    NOTHING = auto()  # the two are equal in all of that


def defeat_of(other: Candidate, chosen: Candidate, layers: int) -> Defeat:
    """The first comparison in which `other` is worse than the chosen candidate, which must fit."""
    memory = other.memory
    if not memory.fits:
        return Defeat.HOST if memory.fits_gpu else Defeat.GPU
    if standing(memory) > standing(chosen.memory):
        return Defeat.HOST_HEADROOM if memory.has_room_on_gpu else Defeat.GPU_HEADROOM
    own, others = complexity(chosen.spec, layers), complexity(other.spec, layers)
    if own.context_parallel == 1 and others.context_parallel > 1:
        return Defeat.CONTEXT
    if others.is_tiled and not own.is_tiled:
        return Defeat.TILES
    if other.speed.step_seconds > chosen.speed.step_seconds * TIE_MARGIN:
        return Defeat.SPEED
    if others > own:
        return Defeat.SIMPLICITY
    if others == own and memory.required_bytes > chosen.memory.required_bytes:
        return Defeat.MEMORY
    # The tie margin counts from the fastest of all, so a candidate just behind the chosen one can be outside it.
    return Defeat.SPEED if other.speed.step_seconds > chosen.speed.step_seconds else Defeat.NOTHING
