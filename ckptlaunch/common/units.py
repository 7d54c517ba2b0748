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


def percent(share: float) -> str:
    """A share in whole percent, or to a tenth where it is small."""
    hundredths = 100 * share
    if 0 < hundredths < 0.1:
        return "under 0.1%"
    return f"{hundredths:,.0f}%" if hundredths >= 10 else f"{round(hundredths, 1):g}%"
