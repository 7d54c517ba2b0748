"""The `ckptlaunch` process."""

import atexit
import gc

_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000


def run() -> None:
    # Importing makes many objects and no garbage. Searching through them, now and again at exit, would
    # take a sixth of `plan`'s time.
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    from ckptlaunch.cli import main

    main(prog_name="ckptlaunch")


if __name__ == "__main__":
    run()
