"""A vision tower beside a language model: its blocks, whether it is trained, and keeping its ranks in step."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ckptlaunch.models.vision import TOWER_NAMES, is_in_tower
from ckptlaunch.runtime.blocks import find_stacks
from ckptlaunch.runtime.rank import BAD_INPUT, Rank
from ckptlaunch.runtime.ranks_together import has_peers

_IN_A_TOWER = rf"(.*\.)?({'|'.join(TOWER_NAMES)})\..*"
_TOWER_INPUTS = ("pixel_values", "pixel_values_videos")


def find_towers(model: nn.Module) -> list[nn.Module]:
    named = model.named_modules()
    return [
        module for path, module in named if is_in_tower(path) and not is_in_tower(path.rpartition(".")[0])
    ]


def tower_blocks(model: nn.Module) -> list[nn.Module]:
    """The members of each tower's longest stack. A shorter one holds the layers that merge its patches."""
    return [block for tower in find_towers(model) for block in max(find_stacks(tower), key=len, default=())]


def trains_tower(model: nn.Module) -> bool | None:
    """None if it has none."""
    towers = find_towers(model)
    return any(weight.requires_grad for tower in towers for weight in tower.parameters()) if towers else None


def must_freeze(rank: Rank) -> bool:
    """Whether the user has said that the tower is not trained. Our own default only describes the script."""
    is_the_users = rank.asked_for("train_vision") and not rank.origins["train_vision"].is_ours
    return is_the_users and not rank.spec.training.train_vision


def freeze_towers(model: nn.Module) -> None:
    for tower in find_towers(model):
        tower.requires_grad_(False)


def skip_backward_in_frozen_towers(model: nn.Module) -> None:
    """For checkpointing, transformers makes every embedding's output require a gradient, that of the patches too."""
    if trains_tower(model):
        return
    for module in (module for tower in find_towers(model) for module in tower.modules()):
        for key, hook in list(module._forward_hooks.items()):
            if getattr(hook, "__name__", None) == "make_inputs_require_grads":
                del module._forward_hooks[key]


def excluding_towers(excluded: str | list[str] | set[str] | None) -> str:
    """A LoraConfig's `exclude_modules`, with the towers added."""
    if isinstance(excluded, str):
        return f"{_IN_A_TOWER}|{excluded}"
    return "|".join([_IN_A_TOWER, *(rf"(.*\.)?{re.escape(name)}" for name in sorted(excluded or ()))])


def wrap_towers(model: nn.Module) -> None:
    """FSDP wraps the classes that a model lists. A tower that it leaves out would be gathered whole."""
    listed = getattr(model, "_no_split_modules", None)
    missing = {type(block).__name__ for block in tower_blocks(model)} - set(listed or ())
    if listed and missing:
        vars(model)["_no_split_modules"] = {*listed, *missing}


def check_ranks_agree(rank: Rank, batch: Mapping[str, Any], device: torch.device) -> None:
    """A sharded tower gathers its weights, so a rank with images would wait for ever for one that has none."""
    if not has_peers():
        return
    counts = torch.tensor([int(batch.get(name) is not None) for name in _TOWER_INPUTS], device=device)
    torch.distributed.all_reduce(counts)
    if not set(counts.tolist()) <= {0, torch.distributed.get_world_size()}:
        rank.stop(
            "some ranks have images or videos in this pass and others have none, so they cannot gather the sharded "
            "vision tower together. Give every batch an image, or use --strategy ddp or zero2.",
            BAD_INPUT,
        )
