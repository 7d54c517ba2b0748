"""Decide which of the commands given to `subprocess.Popen` can be forked, and hand those over."""

import contextlib
import inspect
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

_EXECUTE_CHILD = subprocess.Popen._execute_child
_PIPE_ENDS = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
_FORKED_PACKAGES = ("ckptlaunch", "tests", "torch")

# The interpreter and the libraries read these as they load, so a fork would overlook a new value.
_READ_ON_IMPORT = (
    "ACCELERATE_LOG_LEVEL",
    "DATASETS_",
    "DISABLE_KERNEL_MAPPING",
    "DS_",
    "HF_",
    "HOME",
    "LANG",
    "LC_",
    "LD_",
    "MKL_",
    "OMP_NUM_THREADS",
    "PRETEND_CUDA_CARD",
    "PYTHON",
    "PYTORCH_",
    "TORCH_",
    "TRANSFORMERS_",
    "XDG_",
)
# The exceptions: a fork applies these itself, or they make no difference offline and on the CPU.
_MAY_DIFFER = (
    "HF_HUB_DISABLE_TELEMETRY",
    "PYTHONDONTWRITEBYTECODE",
    "PYTHONHASHSEED",  # a test that depends on it is marked `cold`
    "PYTHONPATH",
    "PYTHONUNBUFFERED",
    "PYTORCH_CUDA_ALLOC_CONF",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING",
)


@dataclass(frozen=True, kw_only=True)
class Command:
    """A Python process that `Popen` has been asked to start."""

    words: list[str]  # a script, or `-m` and a module, and then its arguments
    unbuffered: bool
    folder: str
    variables: dict[str, str]
    streams: list[int]  # the descriptors that become stdin, stdout and stderr
    passed_descriptors: list[int]
    new_session: bool
    process_group: int | None
    prepare: Callable[[], None] | None  # Popen's `preexec_fn`


def import_settings(variables):
    """Those of the variables that must be the same in a fork as in the warm process."""
    return {
        name: value
        for name, value in variables.items()
        if name.startswith(_READ_ON_IMPORT) and name not in _MAY_DIFFER
    }


def _read_command(call):
    """The command that Popen's arguments describe, or None if it is not one to fork."""
    if call["shell"] or call["executable"] or not isinstance(call["args"], list | tuple):
        return None
    program, *words = map(os.fsdecode, call["args"])
    if program != sys.executable or not words:
        return None
    has_unbuffered_flag = words[0] == "-u"
    if has_unbuffered_flag:
        del words[0]
    runs_known_module = words[0] == "-m" and words[1].partition(".")[0] in _FORKED_PACKAGES
    if not (runs_known_module or words[0].endswith(".py")):
        return None
    variables = os.environ if call["env"] is None else call["env"]
    redirected = (call["p2cread"], call["c2pwrite"], call["errwrite"])
    return Command(
        words=words,
        unbuffered=has_unbuffered_flag or bool(variables.get("PYTHONUNBUFFERED")),
        folder=str(Path(call["cwd"] or ".").absolute()),
        variables={os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()},
        streams=[own if given == -1 else given for own, given in enumerate(redirected)],
        passed_descriptors=list(call["pass_fds"]),
        new_session=call["start_new_session"],
        process_group=None if call["process_group"] == -1 else call["process_group"],
        prepare=call["preexec_fn"],
    )


@contextlib.contextmanager
def starting_python_with(start):
    """Offers each command to `start`, which returns the new process's id, or None to have it started cold."""

    def execute_child(popen, *arguments):
        call = inspect.signature(_EXECUTE_CHILD).bind(popen, *arguments).arguments
        command = _read_command(call)
        pid = start(command) if command else None
        if pid is None:
            _EXECUTE_CHILD(popen, *arguments)
            return
        popen.pid = pid
        popen._child_created = True
        popen._close_pipe_fds(*(call[name] for name in _PIPE_ENDS))

    before = subprocess.Popen._execute_child
    subprocess.Popen._execute_child = execute_child
    try:
        yield
    finally:
        subprocess.Popen._execute_child = before
