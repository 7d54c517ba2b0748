"""A pretend CUDA device, on which the libraries take their CUDA branches.

Its tensors are real CPU tensors whose storage carries a mark. Python sees "cuda", while C++ and autograd see the
CPU. docs/architecture.md says what it can and cannot show. A gap in it can give wrong numbers and no error, so a test
always compares with one process.
"""

import atexit
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

from .cards import CARD_VARIABLE, COUNT_VARIABLE

_HERE = Path(__file__).parent
SITE = _HERE / "site"


def pretend_cards(count=2, card="h100"):
    """The variables under which a process, and all that it starts, finds these cards. `cards.CARDS` names the kinds."""
    return {
        CARD_VARIABLE: card,
        COUNT_VARIABLE: str(count),
        "PATH": _before(_HERE / "bin", "PATH"),
        "PYTHONPATH": _before(SITE, "PYTHONPATH"),
        "GLOO_SOCKET_IFNAME": "lo",
        "CKPTLAUNCH_CACHE": os.environ.get("CKPTLAUNCH_CACHE") or _own_cache(),
    }


@cache
def _own_cache():
    """Outside pytest too, what is measured of these cards stays out of the user's cache."""
    folder = tempfile.mkdtemp(prefix="pretend-cards-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _before(folder, variable):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))
