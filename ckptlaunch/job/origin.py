"""Where a job's value came from, and what that allows."""

from enum import StrEnum


class Origin(StrEnum):
    """The values are what plan.json's `sources` holds."""

    # The user asked for it.
    FLAG = "flag"
    COMMAND = "command"  # the flags and config files of a launcher, in a command or a shell script
    JOB_FILE = "job file"
    PRESET = "preset"
    PYTHON = "job"  # the Job that was passed to `make_plan`
    STORED_PLAN = "stored plan"  # what we worked out for a plan, which the user has now named

    # The user's own code or files have it.
    SCRIPT = "script"
    CONFIG_FILES = "config files"
    SCRIPT_DEFAULT = "script default"  # the script leaves it to its library

    # ckptlaunch supplied it.
    MACHINE = "this machine"
    DEFAULT = "default"
    PLANNER = "planner"
    DATASET = "data set"  # counted in its samples
    RETRY = "retry"  # lowered after a GPU ran out of memory
    STAND_IN = "stand-in"  # takes the place of what cannot run in a rehearsal

    @property
    def overrules_script(self) -> bool:
        """Whether the value replaces even one that the script sets explicitly."""
        return self in (Origin.FLAG, Origin.RETRY, Origin.STAND_IN)

    @property
    def is_demand(self) -> bool:
        """Whether `run` must bring the value about. Any other only describes what is expected of the script."""
        return self.is_named or self in (Origin.PRESET, Origin.PYTHON, Origin.STORED_PLAN)

    @property
    def is_named(self) -> bool:
        """Whether the user has written the value down for this very job."""
        return self in (Origin.FLAG, Origin.COMMAND, Origin.JOB_FILE)

    @property
    def comes_with_the_script(self) -> bool:
        """Whether the script would run so without ckptlaunch too."""
        return self in (Origin.SCRIPT, Origin.COMMAND)

    @property
    def is_scripts_own(self) -> bool:
        return self in (Origin.SCRIPT, Origin.SCRIPT_DEFAULT)

    @property
    def is_assumed(self) -> bool:
        """Whether nobody has stated the value."""
        return self in (Origin.DEFAULT, Origin.SCRIPT_DEFAULT)

    @property
    def yields_to_script(self) -> bool:
        """Whether it is asked for, but gives way without an error to a value that the script sets."""
        return self in (Origin.PRESET, Origin.STORED_PLAN)

    @property
    def is_ours(self) -> bool:
        """Whether ckptlaunch worked the value out, so that it may work it out again."""
        return self in (Origin.MACHINE, Origin.DEFAULT, Origin.PLANNER, Origin.DATASET, Origin.STORED_PLAN)
