"""Where ckptlaunch keeps what it has worked out or measured."""

import os
from pathlib import Path

CACHE_VARIABLE = "CKPTLAUNCH_CACHE"


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ckptlaunch"
    return Path(os.environ.get(CACHE_VARIABLE) or usual)
