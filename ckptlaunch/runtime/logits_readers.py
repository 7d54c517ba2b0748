"""Whether anything but the model's own loss may look at a training pass's logits. Each reason completes "..., as"."""

from typing import Any

from torch import nn

from ckptlaunch.runtime import split_obstacles
from ckptlaunch.runtime.stock_code import is_stock, names_used, own_methods


def reader_in_the_trainer(trainer: Any) -> str | None:
    """What the script has put in the place of its Trainer's loss."""
    own = own_methods(trainer)
    if "compute_loss" in own:
        return "the script has its own compute_loss"
    if step := own.get("training_step"):
        names = names_used(step)
        if "super" not in names or not names.isdisjoint(("logits", "compute_loss")):
            return "the script has its own training_step"
    if trainer.compute_loss_func is not None:
        return "the script has its own compute_loss_func"
    if trainer.label_smoother is not None:
        return "label smoothing is done on the logits"
    return None


def logits_reader(trainer: Any) -> str | None:
    if reader := reader_in_the_trainer(trainer):
        return reader
    owner = next(kind for kind in type(trainer).__mro__ if "compute_loss" in vars(kind))
    if owner.__module__ != "transformers.trainer":
        return f"{owner.__name__} has a loss of its own"
    model = split_obstacles.inner_model(trainer)
    head: Any = getattr(model, "get_output_embeddings", lambda: None)()
    if not hasattr(head, "out_features"):
        return "the model has no head over a vocabulary"
    for module in (trainer.model, head):
        if _has_the_scripts_hook(module):
            return f"the script has a hook on {type(module).__name__}"
    return None


def _has_the_scripts_hook(module: nn.Module) -> bool:
    return not all(map(is_stock, module._forward_hooks.values()))
