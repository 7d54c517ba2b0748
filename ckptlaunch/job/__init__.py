"""What the user asks for: the Job, its keys, and the files and flags that it is read from."""

from ckptlaunch.common.errors import InputError
from ckptlaunch.job.schema import Job

__all__ = ["InputError", "Job"]
