"""The precision that each kind of tensor really has. A width is the size of one element in bytes."""

from typing import NamedTuple

from ckptlaunch.job.choices import Dtype
from ckptlaunch.spec.layout import Layout
from ckptlaunch.spec.training import Training

HALF, SINGLE = 2, 4
WIDTHS: dict[Dtype, int] = {"bf16": HALF, "fp16": HALF, "fp32": SINGLE}


class Widths(NamedTuple):
    frozen: int  # frozen, unquantised weights at rest
    trained: int  # trainable weights at rest; ZeRO's master copy comes on top
    weights: int  # the model's weights as the forward pass sees them
    adapters: int  # likewise
    quant_compute: int  # what a quantised weight is unpacked to
    autocast: bool
    fp16: bool  # the 16-bit type is fp16, and not bf16


def widths_of(training: Training, layout: Layout) -> Widths:
    """The widths once the strategy has wrapped the model."""
    loaded = widths_as_loaded(training, layout.dtype)
    if layout.strategy.uses_deepspeed:
        return _under_deepspeed(loaded, training, layout)
    if layout.strategy.uses_fsdp and training.is_mixed:
        return _under_mixed_fsdp(loaded, training, layout)
    return loaded


def widths_as_loaded(training: Training, dtype: Dtype) -> Widths:
    """The widths that transformers and PEFT leave, which one GPU and DDP train with."""
    frozen = SINGLE if training.upcasts_frozen_weights else WIDTHS[dtype]
    adapters = HALF if training.has_half_adapters else SINGLE
    return Widths(
        frozen=frozen,
        trained=adapters if training.has_adapters else frozen,
        weights=frozen,
        adapters=adapters,
        quant_compute=WIDTHS[dtype],
        autocast=training.is_mixed,
        fp16=training.mixed_precision == "fp16" or (dtype == "fp16" and not training.is_mixed),
    )


def _under_deepspeed(loaded: Widths, training: Training, layout: Layout) -> Widths:
    """The engine casts the whole model, and runs it without autocast."""
    if training.is_mixed:
        model = HALF
    elif layout.strategy.partitions_on_load and not training.is_quantised:
        model = SINGLE  # zero.Init makes every weight in the engine's dtype
    else:
        model = loaded.frozen
    adapters = HALF if training.is_mixed else loaded.adapters
    return loaded._replace(
        frozen=model,
        trained=adapters if training.has_adapters else model,
        weights=model,
        adapters=adapters,
        quant_compute=min(loaded.quant_compute, model),
        autocast=False,
    )


def keeps_half_shards(training: Training, layout: Layout) -> bool:
    """Whether accelerate must be kept from making fp32 shards of the 16-bit weights that are trained.

    That is offered under FSDP2 with bf16 only: fp16's loss scaling needs fp32 gradients.
    """
    would_upcast = layout.uses_fsdp2 and training.mixed_precision == "bf16" and not training.is_quantised
    are_half = training.has_half_adapters if training.has_adapters else layout.dtype == "bf16"
    return would_upcast and are_half and training.asks_for_half_weights


def _under_mixed_fsdp(loaded: Widths, training: Training, layout: Layout) -> Widths:
    """FSDP gathers every weight in 16 bits, and accelerate keeps the shards that are trained in fp32."""
    accelerate_upcasts = layout.uses_fsdp1 or not training.is_quantised
    return loaded._replace(
        trained=SINGLE if accelerate_upcasts and not keeps_half_shards(training, layout) else loaded.trained,
        weights=HALF,
        adapters=HALF,
        quant_compute=HALF,
        autocast=layout.uses_fsdp1,  # accelerate's FSDP2 path adds none
    )
