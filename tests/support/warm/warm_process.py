"""The process that holds the libraries, and pytest's connection to it. Run as a module, this file is that process."""

import compileall
import contextlib
import ctypes
import dataclasses
import gc
import importlib
import os
import pickle
import socket
import subprocess
import sys
import threading

import psutil

from tests.support.paths import ROOT
from tests.support.pretend_cuda import CARD_VARIABLE, SITE, pretend_cards
from tests.support.warm.forking import Forker

# Never ckptlaunch, whose imports are under test. Nor bitsandbytes, which decides on import whether to compile.
LIBRARIES = (
    "torch.distributed.run",
    "torch.distributed.fsdp",
    "torch.distributed.checkpoint.state_dict",
    "torch._inductor.compile_fx",
    "accelerate.commands.launch",
    "transformers.trainer",
    "transformers.models.llama.modeling_llama",
    "datasets",
    "peft",
    "trl.trainer.sft_trainer",
    "deepspeed",
)
_MODULE = "tests.support.warm.warm_process"
_LONGEST_MESSAGE = 2**18
_PR_SET_CHILD_SUBREAPER = 36


class WarmProcess:
    """Starts the process when the first command comes, so that tests which start none do not wait for it."""

    def __init__(self, card=None):
        """With a `card`, the libraries are imported on that pretend device, as they ask about it only once."""
        self._card = card
        self._with_cards = {}
        self._variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        if card:
            self._variables |= pretend_cards(card=card) | {"PYTHONPATH": str(SITE)}
        self._lock = threading.Lock()
        self._process = None
        self._connection = None

    def start(self, command):
        """Returns the id of a child of this process that runs the command, or None if it must start cold."""
        if sys.platform != "linux" or command.prepare or command.passed_descriptors:
            return None
        card = command.variables.get(CARD_VARIABLE)
        if card != self._card:
            return self._with_cards.setdefault(card, WarmProcess(card)).start(command)
        with self._lock:
            if self._process is None:
                self._connect()
            with _adopting_orphans():
                socket.send_fds(self._connection, [pickle.dumps(command)], command.streams)
                answer = self._connection.recv(_LONGEST_MESSAGE)
        assert answer, "The warm process has died. `pytest --cold` runs without it."
        return pickle.loads(answer)

    def _connect(self):
        compileall.compile_dir(ROOT / "ckptlaunch", quiet=2)  # or each fork may compile it again
        self._connection, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-um", _MODULE, str(theirs.fileno())],
                cwd=ROOT,
                env=self._variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._connection.recv(_LONGEST_MESSAGE)  # the libraries are imported

    def other_children(self):
        """The children of this process, apart from the warm ones."""
        own = [warm._process.pid for warm in (self, *self._with_cards.values()) if warm._process]
        return [child for child in psutil.Process().children() if child.pid not in own]

    def close(self):
        for warm in self._with_cards.values():
            warm.close()
        if self._process is not None:
            self._connection.close()
            self._process.wait()


@contextlib.contextmanager
def _adopting_orphans():
    """Makes this process the parent of any descendant whose own parent ends meanwhile."""
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)
    try:
        yield
    finally:
        libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0), 0, 0, 0)


def _start_as_orphan(forker, command):
    """Forks through a go-between that ends at once, so that pytest adopts the process and can wait for it."""
    ours, theirs = os.pipe()
    go_between = os.fork()
    if go_between == 0:
        try:
            os.write(theirs, pickle.dumps(forker.start(command, as_orphan=True)))
        finally:
            os._exit(0)
    os.close(theirs)
    os.waitpid(go_between, 0)
    with os.fdopen(ours, "rb") as answer:
        return pickle.load(answer)


def _serve(connection):
    variables_at_start = dict(os.environ)
    gc.disable()  # importing makes many objects and no garbage
    # CUDA does not survive a fork, and importing DeepSpeed starts it.
    has_cuda = importlib.import_module("torch").cuda.is_available()
    can_fork = CARD_VARIABLE in os.environ or not has_cuda
    if can_fork:
        for name in LIBRARIES:
            importlib.import_module(name)
    forker = Forker(variables_at_start)
    connection.send(b"ready")
    while True:
        message, streams, _, _ = socket.recv_fds(connection, _LONGEST_MESSAGE, maxfds=3)
        if not message:
            return
        command = dataclasses.replace(pickle.loads(message), streams=streams)
        pid = _start_as_orphan(forker, command) if can_fork else None
        for descriptor in streams:
            os.close(descriptor)
        connection.send(pickle.dumps(pid))


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)  # an orderly exit takes seconds
