from ckptlaunch.job import InputError


class CannotEstimateError(InputError):
    """The model is real, but its memory cannot be worked out. It can still launch under a pinned strategy."""
