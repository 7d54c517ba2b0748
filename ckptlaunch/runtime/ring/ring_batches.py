"""What ring attention needs of a batch. It has no mask: every token sees all that come before it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional

NO_LABEL = -100
_SPLIT_BY_THE_TRAINER = ("input_ids", "labels", "shift_labels", "attention_mask", "position_ids")


def padded_length(length: int, ranks: int) -> int:
    """Each rank takes one piece from each end of the sequence, so that all have as much to attend to."""
    return length + -length % (2 * ranks)


def batch_obstacle(batch: Mapping[str, Any]) -> str | None:
    """Why the ring would give this batch another loss than one GPU does."""
    for name, value in batch.items():
        if isinstance(value, torch.Tensor) and value.ndim > 0 and name not in _SPLIT_BY_THE_TRAINER:
            return f"its batches hold {name}, which is not split along the sequence"
    tokens = batch.get("input_ids")
    if tokens is None or batch.get("labels") is None:
        return "its batches lack input_ids or labels"
    for name in _SPLIT_BY_THE_TRAINER:
        if batch.get(name) is not None and batch[name].shape != tokens.shape:
            return f"its {name} is not one value for each token"
    mask = batch.get("attention_mask")
    is_real = torch.ones_like(tokens, dtype=torch.bool) if mask is None else mask != 0
    if (is_real[:, 1:] & ~is_real[:, :-1]).any():
        return "a sample is padded on the left, and its tokens would attend to the padding"
    if (~is_real & (_targets(batch) != NO_LABEL)).any():
        return f"its padding has labels other than {NO_LABEL}, and would be predicted from other padding"
    positions = batch.get("position_ids")
    starts_anew = positions is not None and (is_real[:, 1:] & (positions.diff() != 1)).any()
    if starts_anew or (mask is not None and (mask > 1).any()):
        return "a row holds several samples (packing or padding_free), which would attend to each other"
    return None


def ready_for_the_ring(batch: Mapping[str, Any], ranks: int) -> dict[str, Any]:
    """A padded copy of a batch with no obstacle. torch goes on to cut each of its tensors in place."""
    tokens = batch["input_ids"]
    rows, length = tokens.shape
    whole = padded_length(length, ranks)

    def padded(tensor: torch.Tensor, value: int) -> torch.Tensor:
        return functional.pad(tensor, (0, whole - length), value=value).contiguous().clone()

    positions = batch.get("position_ids")
    if positions is None:
        positions = torch.arange(length, device=tokens.device).expand(rows, -1)
    mask = batch.get("attention_mask")
    return dict(batch) | {
        "input_ids": padded(tokens, 0),
        "labels": padded(batch["labels"], NO_LABEL),
        "shift_labels": padded(_targets(batch), NO_LABEL),
        "position_ids": padded(positions, 0),
        "attention_mask": padded(torch.ones_like(tokens) if mask is None else mask, 0),
    }


def fingerprint(batch: Mapping[str, Any]) -> torch.Tensor:
    """A few numbers by which the ranks of a group can tell that they hold the same batch."""
    tokens, labels = batch["input_ids"], batch["labels"]
    places = torch.arange(1, tokens.numel() + 1, device=tokens.device)
    sums = [places[-1], (tokens.flatten() * places).sum(), (labels.flatten() * places).sum()]
    return torch.stack(sums)


def _targets(batch: Mapping[str, Any]) -> torch.Tensor:
    """The label that each token is to predict."""
    given: torch.Tensor | None = batch.get("shift_labels")
    return functional.pad(batch["labels"][:, 1:], (0, 1), value=NO_LABEL) if given is None else given
