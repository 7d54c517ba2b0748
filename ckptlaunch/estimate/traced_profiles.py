"""Profiles for an architecture with no formula, scaled from its trace.

The trace has one batch at three lengths, which fix each figure as a + b × length + c × length². The constant is
copies and gradients of weights; the rest grows with the batch. Where the trace does not tell cases apart, as
for a fused loss or for gradients that are added in place, the larger is taken.
"""

from collections.abc import Sequence
from typing import Any

from ckptlaunch.estimate.profile import Profile, Work, hidden_bytes
from ckptlaunch.estimate.weights import weights_of
from ckptlaunch.estimate.workload import Workload

_KERNELS_A_BLOCK = 150  # about what a replayed block launches


def _settings(workload: Workload) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The trace that this workload needs, and the others that a search around it will ask for."""
    recipe, widths = workload.recipe, workload.recipe.widths
    adapters = recipe.adapters and {
        "lora_rank": recipe.adapters.rank,
        "lora_targets": list(recipe.adapters.targets),
        "lora_dropout": 0.1 * recipe.adapters.dropout,
    }

    def setting(weights: int, autocast: bool, adapter_width: int, padded: bool) -> dict[str, Any]:
        numerics = {
            "weights": weights,
            "autocast": autocast,
            "adapter_width": adapter_width if adapters else 0,
        }
        return numerics | {"adapters": adapters, "attention": workload.attention, "padded": padded}

    own = (widths.weights, widths.autocast, widths.adapters)
    likely = [
        setting(*numerics, padded)
        for numerics in dict.fromkeys((own, (2, False, 2)))
        for padded in (False, True)
    ]
    return setting(*own, workload.padded), likely


def _scaled(trace: dict[str, Any], values: Sequence[int], workload: Workload) -> int:
    lengths = trace["lengths"]
    step, (first, second, third) = lengths[1] - lengths[0], values
    square = max((third - 2 * second + first) / (2 * step**2), 0)
    linear = max((third - second) / step - square * (lengths[2] + lengths[1]), 0)
    constant = max(third - linear * lengths[2] - square * lengths[2] ** 2, 0)
    return int(constant + workload.tokens * (linear + square * workload.length) / trace["batch"])


def traced_profiles(workload: Workload, checkpointed: int, training: bool) -> tuple[Profile, ...]:
    recipe, shape, units = workload.recipe, workload.recipe.shape, weights_of(workload.recipe).units
    assert shape.trace is not None
    trace = shape.trace(*_settings(workload))
    figures = {
        kind: [_scaled(trace, column, workload) for column in zip(*rows, strict=True)]
        for kind, rows in trace["units"].items()
    }
    width = recipe.widths.weights

    def profile(kind: str, unit: int, recomputed: bool) -> Profile:
        forward, kept, backward, own_input, flops = figures[kind]
        gradients = units[unit].trained * width
        dequantised = units[unit].largest * width * (recipe.quant is not None and kind != "head")
        backward = max(backward, forward + own_input) + dequantised
        cached = units[unit].trained * 2 * (recomputed and recipe.widths.autocast)
        passes = 1 + training * (1 + recipe.full + recomputed)
        work = Work(half_flops=flops * passes, bytes_written=forward * passes, kernels=_KERNELS_A_BLOCK)
        if width == 4 and not recipe.widths.autocast:
            work = work._replace(half_flops=0, single_flops=work.half_flops)
        left = 0
        if kind == "head":
            left = shape.vocab * shape.hidden * width * (recipe.tied and recipe.full)
            left += workload.tokens * shape.vocab * width * workload.keep_logits
        return Profile(
            forward + dequantised,
            own_input if recomputed else kept,
            cached,
            backward,
            max(backward, gradients + 2 * own_input),
            left,
            work,
        )

    hidden, table_gradient = (
        hidden_bytes(workload),
        shape.vocab * shape.hidden * width * recipe.trains_embedding,
    )
    # The embeddings' sum, its norm and its dropout may each save a tensor.
    embedding = Profile(
        4 * hidden,
        3 * hidden * recipe.full + figures["shared"][0],
        0,
        hidden + table_gradient,
        hidden + table_gradient,
        0,
        Work(),
    )
    blocks = (
        profile(block.name, index + 1, index < checkpointed) for index, block in enumerate(shape.blocks)
    )
    return (embedding, *blocks, profile("head", -1, False))
