"""Logits that are not made until it is known what they are wanted for.

A model's own `forward` handles them as it would a tensor. They remember what it does to each token's row, such
as scaling and soft-capping, and pass on to the hidden states what it does across tokens, such as a shift. If they
then reach `cross_entropy`, it is taken in chunks. Any other use makes the real tensor, so nothing is ever guessed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

_CASTS = ("float", "to")
_ARITHMETIC = ("tanh", "sigmoid", "mul", "div", "clamp")
_WHOLE = slice(None)


class RowStep(NamedTuple):
    """Something that is done to each token's logits, and to them alone."""

    apply: Callable[[torch.Tensor], torch.Tensor]
    is_cast: bool = False


class Head(Protocol):
    def logits(self, hidden: torch.Tensor) -> torch.Tensor: ...

    def token_losses(
        self, hidden: torch.Tensor, steps: tuple[RowStep, ...], labels: torch.Tensor, ignore_index: int
    ) -> torch.Tensor: ...


@dataclass(eq=False, repr=False)
class DeferredLogits:
    head: Head
    hidden: torch.Tensor
    width: int
    dtype: torch.dtype
    steps: tuple[RowStep, ...] = ()

    def __post_init__(self) -> None:
        self._made: torch.Tensor | None = None

    def whole(self) -> torch.Tensor:
        """The real tensor. It is made once, since the model may go on to change it in place."""
        if self._made is None:
            logits = self.head.logits(self.hidden)
            for step in self.steps:
                logits = step.apply(logits)
            self._made = logits
        return self._made

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hidden.shape[:-1], self.width))

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> Any:
        return self if self._made is None else self._made.contiguous()

    def reshape(self, *shape: Any) -> Any:
        is_flattening = len(shape) == 2 and shape[1] == self.width
        if not is_flattening or self._made is not None:
            return self.whole().reshape(*shape)
        return replace(self, hidden=self.hidden.reshape(shape[0], self.hidden.shape[-1]))

    view = reshape

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        if self._made is None:
            if _picks_tokens(parts, self.hidden.ndim):
                return replace(self, hidden=self.hidden[index])
            if len(parts) == 2 and parts[0] is ... and isinstance(parts[1], slice):
                step = RowStep(lambda logits: logits[index])
                return replace(self, steps=(*self.steps, step), width=len(range(self.width)[parts[1]]))
        return self.whole()[index]

    def __mul__(self, other: Any) -> Any:
        return self._call("mul", (other,), {})

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        return self._call("div", (other,), {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Python and the libraries probe objects for such names
            raise AttributeError(name)
        if name in (*_CASTS, *_ARITHMETIC):
            return lambda *args, **kwargs: self._call(name, args, kwargs)
        if not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        return getattr(self.whole(), name)

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = (*args, *kwargs.values())
        if name in _CASTS:
            is_row_step = all(each is torch.float32 for each in given)
        else:
            is_row_step = all(isinstance(each, int | float) for each in given)
        if not is_row_step or self._made is not None:
            return getattr(self.whole(), name)(*_made_whole(args), **_made_whole(kwargs))
        step = RowStep(lambda logits: getattr(logits, name)(*args, **kwargs), is_cast=name in _CASTS)
        return replace(self, steps=(*self.steps, step), dtype=torch.float32 if step.is_cast else self.dtype)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        logits = args[0] if args else None
        if isinstance(logits, cls) and logits._made is None:
            if function is functional.cross_entropy and logits._is_plain_loss(*args[1:], **kwargs):
                return logits._cross_entropy(*args[1:], **kwargs)
            name = getattr(function, "__name__", "")
            if name in _ARITHMETIC and function is getattr(torch, name):
                return logits._call(name, args[1:], kwargs)
        return function(*_made_whole(args), **_made_whole(kwargs))

    def _is_plain_loss(self, target: Any, *, ignore_index: int = 0, reduction: str = "", **rest: Any) -> bool:
        """Whether each row has one label, and there are no class weights and no smoothing."""
        has_no_options = all(value is None or _is_zero(value) for value in rest.values())
        has_labels = isinstance(target, torch.Tensor) and target.dtype is torch.int64
        return has_no_options and has_labels and self.hidden.ndim == 2 and target.shape == self.shape[:1]

    def _cross_entropy(
        self, target: torch.Tensor, *, ignore_index: int = -100, reduction: str = "mean", **_: Any
    ) -> torch.Tensor:
        losses = self.head.token_losses(self.hidden, self.steps, target, ignore_index).float()
        if reduction == "none":
            return losses
        if reduction == "sum":
            return losses.sum()
        # With no label at all, torch's mean is NaN and its gradients are zero.
        labelled = (target != ignore_index).sum()
        return losses.sum() / labelled.clamp(min=1) + torch.where(labelled == 0, math.nan, 0.0)


def _is_zero(value: Any) -> bool:
    return isinstance(value, int | float) and value == 0


def _picks_tokens(index: tuple[Any, ...], dimensions: int) -> bool:
    """Whether an index leaves the last dimension alone."""
    if any(part is ... for part in index):
        return isinstance(index[-1], slice) and index[-1] == _WHOLE
    is_mask = [isinstance(part, torch.Tensor) and part.dtype is torch.bool for part in index]
    indexed = sum(part.ndim if masks else 1 for part, masks in zip(index, is_mask, strict=True))
    ends_whole = isinstance(index[-1], slice) and index[-1] == _WHOLE
    return indexed < dimensions or (indexed == dimensions and ends_whole)


def _made_whole(values: Any) -> Any:
    return tree_map_only(DeferredLogits, DeferredLogits.whole, values)


def _on_the_real_tensor(operator: str) -> Callable[..., Any]:
    return lambda logits, *others: getattr(logits.whole(), operator)(*_made_whole(others))


# Python looks operators up on the class, so `__getattr__` never sees them.
for _operator in "add radd sub rsub rtruediv neg pow matmul eq ne lt le gt ge setitem len iter".split():  # noqa: SIM905
    setattr(DeferredLogits, f"__{_operator}__", _on_the_real_tensor(f"__{_operator}__"))
