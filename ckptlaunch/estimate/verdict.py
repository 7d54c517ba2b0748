"""How sure a plan is to fit. docs/memory.md has the evidence for the bands."""

from enum import StrEnum


class Verdict(StrEnum):
    """The values are what plan.json's `verdict` holds."""

    FITS = "fits"  # with the margin, and with headroom left on the GPU and on the host
    TIGHT = "tight"  # inside the headroom, short of only the allocator's slack, or needing an unusual host
    NO = "no"
    UNKNOWN = "unknown"  # something that may move memory is not understood
