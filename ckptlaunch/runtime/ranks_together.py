"""Small exchanges between the ranks. Every rank must make the same call."""

from typing import Any

import torch
import torch.distributed as dist


def has_peers() -> bool:
    """A rehearsal only pretends to have other ranks."""
    return dist.is_initialized() and dist.get_backend() != "fake" and dist.get_world_size() > 1


def first_on_any_rank(finding: str | None, device: torch.device) -> str | None:
    """The finding of the first rank that has one. While none has, this costs one small exchange."""
    if not has_peers():
        return finding
    if not true_on_any_rank(finding is not None, device):
        return None
    first: str = next(each for each in from_each_rank(finding) if each is not None)
    return first


def true_on_any_rank(true_here: bool, device: torch.device) -> bool:
    if not dist.is_initialized():
        return true_here
    votes = torch.tensor([int(true_here)], device=device)
    dist.all_reduce(votes)
    return bool(votes.item())


def wait_for_all_ranks(device: torch.device) -> None:
    true_on_any_rank(False, device)  # no rank has the answer until all have given theirs


def from_first_rank(value: Any, device: torch.device) -> Any:
    values = [value]
    if dist.is_initialized():
        dist.broadcast_object_list(values, src=0, device=device)
    return values[0]


def from_each_rank(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
