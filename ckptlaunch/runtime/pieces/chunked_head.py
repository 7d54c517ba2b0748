"""A loss that never holds the whole logits, for a model whose own `forward` still computes it.

Auxiliary losses, the shift of the labels and the count of a step's tokens therefore stay the model's own.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ckptlaunch.libraries.chunked_loss import loss_chunks
from ckptlaunch.libraries.versions import installed_has
from ckptlaunch.runtime.pieces.deferred_logits import DeferredLogits, RowStep
from ckptlaunch.runtime.pieces.splitting import split_evenly
from ckptlaunch.runtime.stand_ins import replaced_on

_MARKER = "_chunked_loss"


def chunk_loss(model: nn.Module) -> "ChunkedLoss | None":
    """Makes each training pass that is given `labels` take its loss in chunks, and return no logits.

    `model` is the one that is called: a transformers model, or PEFT's wrapper of it. Call this before DDP, FSDP or
    DeepSpeed wraps it. Returns None if it has no head over a vocabulary.
    """
    head = getattr(model, "get_output_embeddings", lambda: None)()
    if _MARKER not in vars(model) and hasattr(head, "out_features"):
        vars(model)[_MARKER] = ChunkedLoss(model, head)
    return vars(model).get(_MARKER)


class ChunkedLoss:
    """Puts a stand-in where the model looks for its head, for the length of each pass."""

    def __init__(self, model: nn.Module, head: Any) -> None:
        self.is_on = True
        self.in_evaluation = False  # set it while the caller wants nothing but the loss
        self.chunks: int | None = None  # set it where each chunk gathers weights, so that all ranks keep step
        self.chunked_passes = 0
        self.made_whole_logits = False  # the model's own code used them for more than its loss
        self.last_pass_had_logits = True  # false also for a model that fuses its own loss
        self._width: int = head.out_features
        self._holder, self._name = next(
            (module, name)
            for module in model.modules()
            for name, child in module.named_children()
            if child is head
        )
        # Hooks, unlike a patched `forward`, outlast accelerate's wrapping and unwrapping.
        model.register_forward_pre_hook(self._start_pass, with_kwargs=True)
        model.register_forward_hook(self._end_pass, prepend=True, always_call=True)

    @property
    def _head(self) -> nn.Module:
        """Looked up each time, since FSDP1 puts its wrapper in the head's place."""
        head = self._holder._modules[self._name]
        assert head is not None
        return head

    @property
    def head_has_layers(self) -> bool:
        """Whether the head is made of others, such as adapters. Each of those gathers its own weights."""
        return next(self._head.children(), None) is not None

    def _defer(self, hidden: torch.Tensor) -> DeferredLogits:
        return DeferredLogits(self, hidden, self._width, _compute_dtype(hidden))

    def _start_pass(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.is_on and kwargs.get("labels") is not None and (model.training or self.in_evaluation):
            vars(self._holder)[self._name] = _StandIn(self._head, self._defer)

    def _end_pass(self, model: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        was_active = vars(self._holder).pop(self._name, None) is not None
        logits = output.get("logits") if isinstance(output, dict) else None
        self.last_pass_had_logits = not was_active or isinstance(logits, torch.Tensor)
        if not was_active:
            return None
        if isinstance(output, tuple):
            return tuple(None if isinstance(value, DeferredLogits) else value for value in output)
        if isinstance(output, dict):
            kept = {key: value for key, value in output.items() if not isinstance(value, DeferredLogits)}
            return type(output)(**kept)
        return None

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        self.made_whole_logits = True
        logits: torch.Tensor = self._head(hidden)
        return logits

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def token_losses(
        self, hidden: torch.Tensor, steps: tuple[RowStep, ...], labels: torch.Tensor, ignore_index: int
    ) -> torch.Tensor:
        """Calls the head once, so that FSDP and DeepSpeed gather its weights for forward and again for backward."""
        self.chunked_passes += 1
        head = self._head
        layer: Any = getattr(head, "_fsdp_wrapped_module", head)
        chunks = self.chunks or loss_chunks(len(hidden))
        if _suits_torch(layer, steps, hidden):
            losses = partial(_by_torch, layer)
        else:
            losses = partial(_by_recomputing, layer.forward, steps)
        with replaced_on(
            layer, "forward", partial(losses, labels=labels, ignore_index=ignore_index, chunks=chunks)
        ):
            result: torch.Tensor = head(hidden)
        return result


class _StandIn:
    """Answers for the head, but defers the logits when it is called."""

    def __init__(self, head: nn.Module, defer: Callable[[torch.Tensor], DeferredLogits]) -> None:
        self._real_head = head
        self._defer = defer

    def __call__(self, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._real_head(hidden, *args, **kwargs) if args or kwargs else self._defer(hidden)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real_head, name)


def _compute_dtype(hidden: torch.Tensor) -> torch.dtype:
    device = hidden.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype


def _suits_torch(head: nn.Module, steps: tuple[RowStep, ...], hidden: torch.Tensor) -> bool:
    """torch's own chunked loss takes a plain head, and nothing after it."""
    is_plain = type(head).forward is nn.Linear.forward and "forward" not in vars(head)
    if not (is_plain and all(step.is_cast for step in steps) and installed_has("linear_cross_entropy")):
        return False
    # It makes a 16-bit weight's gradient either by adding one token at a time, which loses the small shares, or
    # by an fp32 product, which is many times slower.
    return not head.weight.requires_grad or _compute_dtype(hidden) is torch.float32


def _by_torch(
    head: nn.Linear, hidden: torch.Tensor, *, labels: torch.Tensor, ignore_index: int, chunks: int
) -> torch.Tensor:
    dtype = _compute_dtype(hidden)
    options = nn.LinearCrossEntropyOptions(
        batch_chunk_size=max(math.ceil(len(hidden) / chunks), 1),
        acc_policy="compact",
        acc_dtype=torch.promote_types(dtype, torch.float32),
    )
    with torch.autocast(hidden.device.type, enabled=False):
        return functional.linear_cross_entropy(
            hidden.to(dtype),
            head.weight.to(dtype),
            labels.to(hidden.device),
            linear_bias=None if head.bias is None else head.bias.to(dtype),
            ignore_index=ignore_index,
            reduction="none",  # a sum would be taken in 16 bits, and its gradients made before fp16's scaling
            options=options,
        )


def _by_recomputing(
    project: Callable[[torch.Tensor], torch.Tensor],
    steps: tuple[RowStep, ...],
    hidden: torch.Tensor,
    *,
    labels: torch.Tensor,
    ignore_index: int,
    chunks: int,
) -> torch.Tensor:
    """The model's own head and steps on one chunk at a time, each of which is made again in backward."""

    def losses_of(rows: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = project(rows)
        for step in steps:
            logits = step.apply(logits)
        targets = targets.to(logits.device)
        return functional.cross_entropy(logits, targets, ignore_index=ignore_index, reduction="none")

    pieces = zip(split_evenly(hidden, chunks, 0), split_evenly(labels, chunks, 0), strict=True)
    return torch.cat([checkpoint(losses_of, rows, targets, use_reentrant=False) for rows, targets in pieces])
