"""Send rank 0's whole weights to other ranks, at the cost of one copy in each node's memory."""

import contextlib
import mmap
import os
import socket
import tempfile
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ckptlaunch.runtime.ranks_together import from_each_rank

Weights = dict[str, Any]


def send_from_rank_zero(weights: Weights, receivers: list[int], device: torch.device) -> Weights:
    """Returns the weights on each receiver, and nothing elsewhere. Every rank must call it, and `weights` is emptied.

    One receiver on each node keeps them in a file in memory. All map that file, and copy only what they write to.
    """
    outline = from_each_rank({name: _without_data(value) for name, value in weights.items()})[0]
    shapes = {name: value for name, value in outline.items() if isinstance(value, torch.Tensor)}
    own = dist.get_rank()
    hosts = from_each_rank(socket.gethostname())
    keeper = next((number for number in receivers if hosts[number] == hosts[own]), None)
    with _file_in_memory() as path:
        kept = {}
        if own == keeper:
            os.truncate(path, sum(map(room_for, shapes.values())))
            kept = _mapped(path, shapes, mmap.ACCESS_WRITE)
        for name, shape in shapes.items():  # one at a time, so that the GPU never holds more
            tensor = (
                weights.pop(name).to(device).contiguous()
                if own == 0
                else torch.empty_like(shape, device=device)
            )
            dist.broadcast(tensor, src=0)
            if own == keeper:
                kept[name].copy_(tensor)
        paths = from_each_rank(path)
        received = {}
        if keeper is not None and own in receivers:
            received = outline | _mapped(paths[keeper], shapes, mmap.ACCESS_COPY)
        dist.barrier()  # the keeper's file must stay open until all have mapped it
    return received


def _without_data(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty(value.shape, dtype=value.dtype, device="meta")


@contextlib.contextmanager
def _file_in_memory() -> Iterator[Path]:
    """A file that the node's other ranks can open. Unlike one in /dev/shm, it has no limit of its own."""
    if not hasattr(os, "memfd_create"):
        with tempfile.NamedTemporaryFile() as file:
            yield Path(file.name)
        return
    with os.fdopen(os.memfd_create("weights"), "rb") as file_in_memory:
        yield Path(f"/proc/{os.getpid()}/fd/{file_in_memory.fileno()}")


def room_for(shape: torch.Tensor) -> int:
    return (shape.nbytes // mmap.PAGESIZE + 1) * mmap.PAGESIZE


def _mapped(path: Path, shapes: Weights, access: int) -> Weights:
    with path.open("r+b") as file:
        return views_of(mmap.mmap(file.fileno(), 0, access=access), shapes)


def views_of(memory: mmap.mmap, shapes: Weights) -> Weights:
    """The tensors that lie one after another in a mapped file."""
    offsets = accumulate(map(room_for, shapes.values()), initial=0)
    tensors = {}
    for (name, shape), offset in zip(shapes.items(), offsets, strict=False):
        if shape.numel():
            flat = torch.frombuffer(memory, dtype=shape.dtype, count=shape.numel(), offset=offset)
            tensors[name] = flat.view(shape.shape)
        else:
            tensors[name] = torch.empty_like(shape, device="cpu")
    return tensors
