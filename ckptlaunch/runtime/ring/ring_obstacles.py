"""Why a Trainer would learn something else if its sequences were split between ranks.

Each reason completes "..., as".
"""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

from ckptlaunch.runtime import split_obstacles
from ckptlaunch.runtime.logits_readers import reader_in_the_trainer

_ROTARIES_THAT_FOLLOW_THE_LENGTH = ("dynamic", "longrope")


def certain_obstacle(trainer: Any) -> str | None:
    """The first thing that is known to go wrong. What is only not known to be right is `training_obstacle`."""
    checks = (_in_the_model, _in_the_loss, _in_the_data)
    return next((reason for check in checks for reason in check(trainer)), None)


def _in_the_model(trainer: Any) -> Iterator[str]:
    model = split_obstacles.inner_model(trainer)
    if not hasattr(model, "can_generate") or not model.can_generate() or model.config.is_encoder_decoder:
        yield f"{type(model).__name__} is not a causal language model"
        return
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    has_window = not kinds and getattr(config, "sliding_window", None) is not None
    convolves = any(isinstance(module, nn.Conv1d) for module in model.modules())
    is_refused = not getattr(model, "supports_context_parallel", True)
    if kinds - {"full_attention"} or has_window or convolves or is_refused:
        yield "the model has windowed, chunked or recurrent layers"
    if config._attn_implementation != "sdpa":
        yield f"the model's attention is {config._attn_implementation}, and the ring needs sdpa"
    if "position_ids" not in inspect.signature(model.forward).parameters or getattr(config, "alibi", False):
        yield "the model cannot be told where in the sequence a token is"
    rotary = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    if rotary in _ROTARIES_THAT_FOLLOW_THE_LENGTH:
        yield f"the model's {rotary} rotary embedding changes with the last position that a rank sees"
    if getattr(getattr(trainer.model, "active_peft_config", None), "is_prompt_learning", False):
        yield "its adapter puts tokens of its own before each piece"


def _in_the_loss(trainer: Any) -> Iterator[str]:
    if split_obstacles.rows_per_sample(trainer) > 1:
        yield "its loss compares whole samples"
    if reader := reader_in_the_trainer(trainer):
        yield f"{reader}, and would see only a piece of each sample"
    if split_obstacles.balances_experts(trainer):
        yield "the experts' balancing loss would be taken over each piece"
    if not trainer.args.average_tokens_across_devices:
        yield "average_tokens_across_devices is off, so each rank weighs its own tokens"
    yield from split_obstacles.loss_obstacles(trainer)


def _in_the_data(trainer: Any) -> Iterator[str]:
    if getattr(trainer, "padding_free", False) or getattr(trainer.args, "packing", False):
        yield "packing and padding_free join samples in one row, where they would attend to each other"
    accelerator = trainer.accelerator
    is_stream = trainer.train_dataset is not None and split_obstacles.is_stream(trainer.train_dataset)
    if is_stream or accelerator.dispatch_batches or accelerator.split_batches:
        yield "its data is a stream or is dispatched, which gives each rank samples of its own"
