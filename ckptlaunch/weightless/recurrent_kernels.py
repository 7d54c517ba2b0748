"""Stand-ins for the kernels of linear-attention and state-space layers, which need a GPU.

Each saves, returns and briefly holds what the real one does, as read from flash-linear-attention 0.6, mamba-ssm 2.3
and causal-conv1d 1.7. transformers' hub kernels are builds of the same three.
"""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from ckptlaunch.common import patching
from ckptlaunch.spec.widths import SINGLE

_DELTA_CHUNK = 64
_SCAN_CHUNK = 2048  # of Mamba 1's scan


class _Cost(NamedTuple):
    """A kernel's bytes, beside its inputs, its output and their gradients."""

    saved: int = 0
    in_forward: int = 0
    in_backward: int = 0


def _bytes(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8)


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cost: _Cost, shape: Sequence[int], dtype: Any, saves: int, *inputs: Any) -> Any:
        """The first `saves` inputs are saved as they are."""
        saved = _bytes(cost.saved)
        scratch = _bytes(cost.in_forward)
        output = torch.empty(shape, dtype=dtype)
        del scratch
        ctx.save_for_backward(saved, *inputs[:saves])
        ctx.cost = cost
        ctx.forms = [(each.shape, each.dtype) for each in inputs]
        return output

    @staticmethod
    def backward(ctx: Any, _: Any) -> Any:
        held = [ctx.saved_tensors, _bytes(ctx.cost.in_backward)]
        needed = ctx.needs_input_grad[-len(ctx.forms) :]
        grads = [
            torch.empty(shape, dtype=dtype) if needs else None
            for (shape, dtype), needs in zip(ctx.forms, needed, strict=True)
        ]
        del held
        return None, None, None, None, *grads


def _given(*tensors: torch.Tensor | None) -> list[torch.Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _convolution(x: Any, weight: Any, bias: Any = None, *_: Any, **__: Any) -> Any:
    """Saves its input, and lays its output out by token."""
    batch, channels, length = x.shape
    inputs = _given(x, weight, bias)
    return _Kernel.apply(_Cost(), (batch, length, channels), x.dtype, len(inputs), *inputs).transpose(1, 2)


def _delta_rule(query: Any, key: Any, value: Any, g: Any, beta: Any, **_: Any) -> Any:
    query, key, value = (each.contiguous() for each in (query, key, value))
    cost = _delta_cost(query, key, value)
    return _Kernel.apply(cost, value.shape, value.dtype, 2, value, beta, query, key, g), None


def _delta_cost(query: Any, key: Any, value: Any) -> _Cost:
    """It saves normalised copies of q and k, and a triangle for each chunk. Backward makes the states again."""
    batch, length, heads, value_size = value.shape
    width = value.element_size()
    rows = batch * length * heads
    keys = rows * key.shape[-1] * width  # one for each value head
    triangles = rows * _DELTA_CHUNK * width
    states = batch * -(-length // _DELTA_CHUNK) * heads * key.shape[-1] * value_size * width
    recurrence = keys + 2 * value.nbytes + states  # w, u, the new values and h
    return _Cost(
        saved=query.nbytes + key.nbytes + triangles + 2 * rows * SINGLE,
        in_forward=recurrence,
        in_backward=recurrence + states + 2 * keys + 2 * value.nbytes,  # and the gradient of each of those
    )


def _kimi_delta_rule(query: Any, key: Any, value: Any, g: Any, beta: Any, **_: Any) -> Any:
    """The delta rule with a decay for each channel, which it sums in fp32. It has two triangles for each chunk."""
    query, key, value = (each.contiguous() for each in (query, key, value))
    usual = _delta_cost(query, key, value)
    triangles = value.numel() // value.shape[-1] * _DELTA_CHUNK
    decays = g.numel() * SINGLE
    decayed = query.nbytes + key.nbytes
    cost = _Cost(
        saved=usual.saved + triangles * value.element_size() + decays,
        in_forward=usual.in_forward + decayed,
        # It makes the gradients of both triangles in fp32, and those of q, k and the decay twice over.
        in_backward=usual.in_backward + decayed + 2 * triangles * SINGLE + 2 * 3 * decays,
    )
    return _Kernel.apply(cost, value.shape, value.dtype, 2, value, beta, query, key, g), None


def _scan_cost(shape: Sequence[int], *, groups: int, state_size: int, chunk: int, width: int) -> _Cost:
    """Mamba 2's scan of inputs of this shape. It saves its output, and backward makes the states again."""
    batch, length, heads, head_size = shape
    chunks = batch * -(-length // chunk)
    states = chunks * heads * head_size * state_size
    products = chunks * groups * chunk * chunk * SINGLE  # of C and B
    steps = 2 * chunks * chunk * heads * SINGLE
    # Backward holds the states and their gradients in fp32, and then narrow copies of both.
    both_states = 2 * states * (SINGLE + width)
    return _Cost(
        saved=batch * length * heads * head_size * width,
        in_forward=steps + max(states * (SINGLE + width), states * width + products),
        in_backward=steps + 2 * products + both_states,
    )


def _chunk_scan(x: Any, dt: Any, a: Any, b: Any, c: Any, chunk_size: int, **options: Any) -> Any:
    groups, state_size = b.shape[2:]
    cost = _scan_cost(x.shape, groups=groups, state_size=state_size, chunk=chunk_size, width=x.element_size())
    inputs = _given(x, dt, a, b, c, options.get("D"), options.get("dt_bias"))
    output = _Kernel.apply(cost, x.shape, x.dtype, len(inputs), *inputs)
    return (output, None) if options.get("return_final_states") else output


def _whole_mamba2(projected: Any, conv: Any, conv_bias: Any, dt_bias: Any, a: Any, **options: Any) -> Any:
    """The convolution, the scan, the gated norm and the output layer. Backward makes the first and third again."""
    batch, length, _ = projected.shape
    heads, groups = len(a), options.get("ngroups", 1)
    inner = heads * options["headdim"]
    width = projected.element_size()
    scan = _scan_cost(
        (batch, length, heads, options["headdim"]),
        groups=groups,
        state_size=(len(conv) - inner) // (2 * groups),
        chunk=options["chunk_size"],
        width=width,
    )
    convolved = batch * length * len(conv) * width
    normed = batch * length * inner * width
    cost = _Cost(
        saved=scan.saved,
        in_forward=convolved + scan.in_forward,
        in_backward=2 * convolved + 2 * normed + scan.in_backward,
    )
    inputs = _given(projected, conv, conv_bias, dt_bias, a, options["D"], options.get("rmsnorm_weight"))
    scanned = _Kernel.apply(cost, (batch, length, inner), projected.dtype, len(inputs), *inputs)
    # Where this weight is trained, `linear` saves its input, which the real kernel makes again.
    return nn.functional.linear(scanned, options["outproj_weight"], options.get("outproj_bias"))


def _selective_scan(x: Any, dt: Any, a: Any, b: Any, c: Any, *more: Any, **options: Any) -> Any:
    """Mamba 1's scan. It saves its output before the gate, and the state at the end of each long chunk."""
    batch, channels, length = x.shape
    states = batch * channels * -(-length // _SCAN_CHUNK) * 2 * a.shape[-1] * SINGLE
    tensors = [each for each in (*more, *options.values()) if isinstance(each, torch.Tensor)]
    inputs = [x.contiguous(), dt.contiguous(), a, b, c, *tensors]
    output = _Kernel.apply(_Cost(saved=x.nbytes + states), x.shape, x.dtype, len(inputs), *inputs)
    return (output, None) if options.get("return_last_state") else output


# By the name of its fallback in a model's file: the package that has the kernel, and its stand-in.
_KERNELS: dict[str, tuple[str, Callable[..., Any]]] = {
    "causal_conv1d_fn": ("causal-conv1d", _convolution),
    "torch_chunk_gated_delta_rule": ("flash-linear-attention", _delta_rule),
    "chunk_kimi_delta_attention": ("flash-linear-attention", _kimi_delta_rule),
    "mamba2_chunk_scan": ("mamba-ssm", _chunk_scan),
    "mamba2_split_conv1d_scan_combined": ("mamba-ssm", _whole_mamba2),
    "mamba_selective_scan": ("mamba-ssm", _selective_scan),
}


def _fallbacks(model: nn.Module) -> Iterator[tuple[ModuleType, str]]:
    for name in sorted({type(module).__module__ for module in model.modules()}):
        if name.startswith("transformers.models."):
            file = sys.modules[name]
            yield from ((file, function) for function in _KERNELS if vars(file).get(function) is not None)


def kernel_packages(model: nn.Module) -> list[str]:
    """The packages that have kernels for a model's layers."""
    return sorted({_KERNELS[function][0] for _, function in _fallbacks(model)})


def use_kernels_of(packages: Collection[str], model: nn.Module) -> contextlib.ExitStack:
    """Puts the stand-ins for these packages' kernels in place, until the result is closed."""
    undo = contextlib.ExitStack()
    for file, function in list(_fallbacks(model)):
        package, stand_in = _KERNELS[function]
        if package in packages:
            undo.enter_context(patching.swap(file, function, by=stand_in))
    return undo
