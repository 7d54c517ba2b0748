"""The `ckptlaunch` process."""

import atexit
import gc
import sys

from ckptlaunch.common.secrets import hide

_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000


def run() -> None:
    # Importing makes many objects and no garbage. Searching through them, now and again at exit, would
    # take a sixth of `plan`'s time.
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    from ckptlaunch.cli import main

    try:
        main(prog_name="ckptlaunch")
    except Exception:  # a bug of ours, which Python would print past the filter
        import traceback

        sys.exit(hide(traceback.format_exc().rstrip()))


if __name__ == "__main__":
    run()
