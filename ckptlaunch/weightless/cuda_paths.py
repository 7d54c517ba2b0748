"""Make code that runs on CPU tensors allocate what it would on CUDA, where the device picks the code."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from ckptlaunch.common import patching
from ckptlaunch.libraries.versions import installed_has

FLASH_STAND_IN = "weightless_fused"  # transformers looks any name with "flash" in it up as a package
_LARGEST_FLASH_HEAD = 256
_LOSS_CONTEXT = "torch.nn.modules.linear_cross_entropy:_ChunkContext"


class _FusedAttention(torch.autograd.Function):
    """Saves and returns what the flash and memory-efficient kernels do, and computes nothing."""

    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, v: Any, mask: Any, flash: bool) -> Any:
        batch, heads, length, _ = q.shape
        if flash:
            output = torch.zeros_like(q)
        else:
            by_token = q.new_zeros(batch, length, heads, v.shape[-1])  # the memory-efficient kernel's layout
            output = by_token.transpose(1, 2)
        log_sum_exp = q.new_zeros(batch, heads, length, dtype=torch.float32)
        ctx.save_for_backward(q, k, v, mask, output, log_sum_exp)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        q, k, v, mask, _output, _log_sum_exp = ctx.saved_tensors
        input_grads = [torch.zeros_like(tensor) for tensor in (q, k, v)]
        mask_grad = torch.zeros_like(mask) if ctx.needs_input_grad[3] else None
        return *input_grads, mask_grad, None


def _as_autocast_would(tensor: Any) -> Any:
    """Lowers a floating-point argument to autocast's dtype, where autocast is on."""
    if tensor is not None and tensor.is_floating_point() and torch.is_autocast_enabled("cpu"):
        return tensor.to(torch.get_autocast_dtype("cpu"))
    return tensor


def _sdpa(has_flash: bool) -> Callable[..., Any]:
    """Makes a stand-in for `scaled_dot_product_attention` that picks a fused kernel as CUDA does."""

    def attend(query: Any, key: Any, value: Any, attn_mask: Any = None, *_: Any, **__: Any) -> Any:
        q, k, v, mask = map(_as_autocast_would, (query, key, value, attn_mask))
        if mask is not None and mask.dtype == torch.bool:
            mask = q.new_zeros(mask.shape)  # the kernel takes a bias to add
        flash = has_flash and mask is None and q.dtype != torch.float32 and q.shape[-1] == v.shape[-1]
        flash = flash and q.shape[-1] <= _LARGEST_FLASH_HEAD
        return _FusedAttention.apply(q, k, v, mask, flash)

    return attend


def _flash_attention(module: Any, q: Any, k: Any, v: Any, mask: Any, **_: Any) -> Any:
    """Allocates as the flash-attn package, which gathers the real tokens of a padded batch and scatters them back."""
    q, k, v = (t.to(torch.bfloat16) if t.dtype == torch.float32 else t for t in (q, k, v))
    if mask is not None:
        # `mul` makes the copy where `contiguous` would not, and keeps nothing for backward.
        q, k, v = (t.transpose(1, 2).mul(1).contiguous().transpose(1, 2) for t in (q, k, v))
    equal_head_sizes = q.shape[-1] == v.shape[-1]
    output = _FusedAttention.apply(q, k, v, None, equal_head_sizes).transpose(1, 2)
    if mask is not None:
        output = output.clone()
    return output, None


def _dropout(x: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """Keeps a mask of one byte for each element, as CUDA's fused kernel does. The CPU's is as wide as the input."""
    return torch.native_dropout(x, p, True)[0] if training and p > 0 else x


def _in_fp32_under_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function run in fp32 under autocast. CUDA's autocast does so, and the CPU's does not."""

    def in_fp32(x: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_autocast_enabled("cpu") or kwargs.get("dtype") is not None:
            return function(x, *args, **kwargs)
        x, *rest = (
            a.float() if isinstance(a, torch.Tensor) and a.is_floating_point() else a for a in (x, *args)
        )
        return function(x, *rest, **kwargs)

    return in_fp32


def _grouped_product(x: Any, weight: Any, offs: Any) -> Any:
    return _GroupedProduct.apply(x.to(weight.dtype), weight)


class _GroupedProduct(torch.autograd.Function):
    """The experts' grouped product. torch's own checks dtypes and alignment for one device only."""

    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any) -> Any:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.input_shape = x.shape
        return x.new_zeros(len(x), weight.shape[-1])

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        needs_x, needs_weight = ctx.needs_input_grad
        _input, weight = ctx.saved_tensors
        x_grad = grad.new_zeros(ctx.input_shape) if needs_x else None
        weight_grad = torch.zeros_like(weight) if needs_weight else None
        return x_grad, weight_grad


@contextlib.contextmanager
def cuda_paths(*, padded: bool, has_flash: bool = True, real_batches: bool = False) -> Iterator[None]:
    """Makes torch and transformers allocate as they do on CUDA, inside the block.

    Args:
        padded: Answers the questions that transformers would put to the attention mask's data.
        has_flash: Whether the GPU can run SDPA's flash kernel.
        real_batches: The batches hold data, so transformers can see for itself whether samples are packed.
    """
    AttentionInterface.register(FLASH_STAND_IN, _flash_attention)
    AttentionMaskInterface.register(
        FLASH_STAND_IN, lambda *_, attention_mask=None, **__: attention_mask if padded else None
    )
    with contextlib.ExitStack() as stack:
        for patch in itertools.chain(
            _patch_torch(has_flash), _patch_transformers(padded, has_flash, real_batches)
        ):
            stack.enter_context(patch)
        yield


def _patch_torch(has_flash: bool) -> Iterator[contextlib.ExitStack]:
    """Installs the patches one by one, yielding each so that it can be undone."""
    yield patching.replace("torch.nn.functional:scaled_dot_product_attention", by=_sdpa(has_flash))
    yield patching.replace("torch.nn.functional:dropout", by=_dropout)
    yield patching.decorate(
        "torch.nn.functional:softmax",
        "torch.nn.functional:layer_norm",
        "torch:pow",
        by=_in_fp32_under_autocast,
    )
    # Asked about no device in particular, torch answers for CUDA.
    yield patching.around("torch:is_autocast_enabled")(lambda is_enabled, device="cpu": is_enabled(device))
    yield patching.replace("torch.optim.optimizer:_get_foreach_kernels_supported_devices", by=lambda: ["cpu"])
    if installed_has("linear_cross_entropy"):
        yield patching.around(f"{_LOSS_CONTEXT}.build")(_with_cudas_buffers)
        # Only CUDA multiplies into a buffer of another dtype. The product allocates nothing.
        yield patching.replace(f"{_LOSS_CONTEXT}.mm", by=lambda *_, **__: None)


class _CpuThatSaysCuda(str):
    type = "cuda"


def _with_cudas_buffers(build: Any, kind: Any, hidden: Any, *args: Any, **kwargs: Any) -> Any:
    """Sets torch's chunked loss up as for CUDA. For the CPU it would make an fp32 copy of the head's weight."""
    on_cuda = SimpleNamespace(device=_CpuThatSaysCuda("cpu"), dtype=hidden.dtype, shape=hidden.shape)
    context = build(kind, on_cuda, *args, **kwargs)
    context.input = hidden
    return context


def _patch_transformers(padded: bool, has_flash: bool, real_batches: bool) -> Iterator[contextlib.ExitStack]:
    """Installs the patches one by one, yielding each so that it can be undone."""

    def needs_no_mask(padding: Any, kv_length: int = 0, window: int | None = None) -> bool:
        has_padding = padded and padding is not None
        is_cut_by_window = window is not None and kv_length >= window
        return not has_padding and not is_cut_by_window

    def needs_no_causal_mask(padding: Any, q_length: int, kv_length: int, *rest: Any) -> bool:
        return needs_no_mask(padding, kv_length, window=rest[-1])  # after one offset, or two

    def groups_queries(mask: Any, key: Any, *rest: Any) -> bool:
        """Groups them as `ckptlaunch run` does: only where the flash kernel will take them."""
        is_16_bit = key.dtype != torch.float32 or torch.is_autocast_enabled("cpu")
        fits_flash = key.shape[-1] <= _LARGEST_FLASH_HEAD
        return has_flash and mask is None and is_16_bit and fits_flash

    yield patching.replace("transformers.masking_utils:_ignore_causal_mask_sdpa", by=needs_no_causal_mask)
    yield patching.replace("transformers.masking_utils:_ignore_bidirectional_mask_sdpa", by=needs_no_mask)
    yield patching.replace("transformers.integrations.sdpa_attention:use_gqa_in_sdpa", by=groups_queries)
    if not real_batches:
        yield patching.replace("transformers.masking_utils:find_packed_sequence_indices", by=lambda _: None)
    yield patching.replace("transformers.integrations.moe:_grouped_mm", by=_grouped_product)


def trl_kernels() -> contextlib.ExitStack:
    """Makes TRL's tiled loss allocate nothing, as with Triton. Its CPU fallback makes fp32 copies of each tile."""
    if installed_has("trl_fused_head_on_cpu"):
        return patching.replace(
            "trl.kernels.chunked_divergence:_project",
            "trl.kernels.chunked_divergence:_stats_tile",
            "trl.kernels.chunked_divergence:_ratio_tile",
            "trl.kernels.chunked_divergence:_jsd_tile",
            "trl.kernels.chunked_divergence:_backward_tile",
            "trl.kernels.chunked_divergence:_addmm_fp32",
            "trl.kernels.chunked_logprob:_forward_tile",
            "trl.kernels.chunked_logprob:_backward_tile",
            "trl.kernels.chunked_logprob:_addmm_fp32",
            by=lambda *_, **__: None,
        )
    return contextlib.ExitStack()
