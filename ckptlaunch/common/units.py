"""Sizes in bytes, and how they are printed."""

MIB = 2**20
GIB = 2**30


def gib(size: float) -> str:
    """A size in GiB, with fewer decimals the larger it is."""
    if size >= 1000 * GIB:
        decimals = 0
    elif size >= GIB / 2:
        decimals = 1
    else:
        decimals = 2
    return f"{size / GIB:,.{decimals}f} GiB"
