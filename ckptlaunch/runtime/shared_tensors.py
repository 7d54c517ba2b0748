"""Keep one copy on a node of each tensor that several of its ranks hold alike.

The first rank to make a tensor writes it to a file in memory. The others find that file among their siblings'
open ones, compare it byte for byte with their own, and map it. The mapping is copy-on-write, so no rank sees
another's changes, and the kernel frees the file when the last rank lets go of it. There is no collective: the
ranks may load at different times, or different models.
"""

import contextlib
import fcntl
import os
import resource
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import psutil
import torch

_SMALLEST_SHARED = 64 * 1024  # bytes; a norm's weight is not worth a file
_FINGERPRINTED = 4096  # bytes
_FIRST_DESCRIPTOR = 1024  # lower ones stay free for the script, as select() takes no others


def can_share() -> bool:
    """Whether this system has files in memory, and lets the ranks take turns."""
    if not hasattr(os, "memfd_create"):
        return False
    try:
        with _locked(os.getpid()):
            return True
    except OSError:
        return False


@contextlib.contextmanager
def _locked(process: int) -> Iterator[None]:
    """Locks a process's folder in /proc, which needs no file of ours. The kernel unlocks it if the holder dies."""
    folder = os.open(f"/proc/{process}", os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)


class SharedTensors:
    def __init__(self) -> None:
        self._launcher = psutil.Process(os.getppid())  # whose children are the node's ranks
        self._ranks = [child.pid for child in self._launcher.children()]
        self._has_turn = False
        self.failure: str | None = None  # why some tensor could not be shared
        _, most_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_open_files, most_open_files))

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Keeps the node's other ranks waiting."""
        if self._has_turn:
            yield
            return
        with _locked(self._launcher.pid):
            self._has_turn = True
            try:
                yield
            finally:
                self._has_turn = False

    def share(self, name: str, tensor: torch.Tensor) -> None:
        """Moves a tensor's data into the node's copy, in place. One that is not worth it is left alone."""
        if not _is_private_and_large(tensor.data):
            return
        try:
            self._share(name, tensor)
        except (OSError, RuntimeError) as error:  # a sandbox may forbid any of it; the tensor is still whole
            self.failure = str(error)

    def _share(self, name: str, tensor: torch.Tensor) -> None:
        data = tensor.data
        own = data.view(-1).view(torch.uint8)
        fingerprint = zlib.crc32(own[:_FINGERPRINTED].numpy().tobytes() + name.encode())
        label = f"ckptlaunch-{fingerprint:08x}-{data.nbytes}"
        with self.turn(), self._open_existing(label) or _new_file(label, own) as file:
            path = f"/proc/self/fd/{file.fileno()}"
            shared = torch.from_file(path, shared=False, size=data.nbytes, dtype=torch.uint8, device="cpu")
            # The others can find the file for as long as this rank has it open.
            descriptor = fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, _FIRST_DESCRIPTOR)
        weakref.finalize(shared.untyped_storage(), os.close, descriptor)
        if torch.equal(shared, own):
            tensor.data = shared.view(data.dtype).view(data.shape)

    def _open_existing(self, label: str) -> BinaryIO | None:
        wanted = f"/memfd:{label} (deleted)"
        for link in self._open_files():
            with contextlib.suppress(OSError):  # a rank may close a file at any time
                if os.readlink(link) == wanted:  # noqa: PTH115
                    return Path(link).open("rb")
        return None

    def _open_files(self) -> Iterator[str]:
        """The files that the node's ranks have open, with each rank's newest first."""
        for rank in self._ranks:
            with contextlib.suppress(OSError):
                numbers = os.listdir(f"/proc/{rank}/fd")  # noqa: PTH208
                yield from (f"/proc/{rank}/fd/{number}" for number in reversed(numbers))


def _is_private_and_large(data: torch.Tensor) -> bool:
    if type(data) is not torch.Tensor or not data.is_cpu:
        return False
    if not data.is_contiguous() or data.nbytes < _SMALLEST_SHARED:
        return False
    return data.untyped_storage().resizable()  # one that is mapped from the checkpoint is not


def _new_file(label: str, content: torch.Tensor) -> BinaryIO:
    file = os.fdopen(os.memfd_create(label), "wb")
    file.write(content.numpy().data)
    file.flush()
    return file
