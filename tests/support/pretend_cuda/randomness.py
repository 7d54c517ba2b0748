"""Each card has a generator of its own, so that code which restores only the host's shows its fault."""

import collections
import contextlib

import torch
from torch.utils._python_dispatch import _disable_current_modes

_UNSEEDED = 67_280_421_310_721  # torch's own default
generator_of_card = collections.defaultdict(lambda: torch.Generator().manual_seed(_UNSEEDED))


@contextlib.contextmanager
def drawing_on(card):
    """Lends the card's state to the host's generator, which is the one that CPU kernels draw from."""
    host, own = torch.default_generator, generator_of_card[card.index]
    with _disable_current_modes():
        hosts_state = host.get_state()
        host.set_state(own.get_state())
    try:
        yield
    finally:
        with _disable_current_modes():
            own.set_state(host.get_state())
            host.set_state(hosts_state)
