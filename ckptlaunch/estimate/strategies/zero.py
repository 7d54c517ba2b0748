"""What the stages of DeepSpeed's ZeRO have in common: buckets of gradients, and fp32 master weights in parts."""

from functools import lru_cache
from typing import NamedTuple

from ckptlaunch.estimate.recipe import Recipe
from ckptlaunch.estimate.strategies.strategy_settings import StrategySettings
from ckptlaunch.estimate.weights import Weights, weights_of
from ckptlaunch.libraries.zero_settings import ZeroSettings
from ckptlaunch.spec.widths import SINGLE


def options(settings: StrategySettings) -> ZeroSettings:
    assert settings.zero is not None
    return settings.zero


class Bucket(NamedTuple):
    """Gradients that are reduced together. Their elements are numbered in the order of backward."""

    start: int
    elements: int
    tensors: int


@lru_cache(maxsize=16)
def reduced_buckets(recipe: Recipe, capacity: int) -> list[list[Bucket]]:
    """For each unit, the buckets that are reduced during its backward.

    A bucket is reduced when the next gradient would overfill it, and the last one when backward ends. A
    gradient that is larger than `capacity` makes a bucket by itself.
    """
    in_backward_order: list[list[Bucket]] = []
    start = elements = tensors = 0
    for unit in reversed(weights_of(recipe).units):
        buckets = []
        for size in reversed(unit.trainable):
            if elements and elements + size > capacity:
                buckets.append(Bucket(start, elements, tensors))
                start += elements
                elements = tensors = 0
            elements += size
            tensors += 1
        in_backward_order.append(buckets)
    in_backward_order[-1].append(Bucket(start=start, elements=elements, tensors=tensors))
    return in_backward_order[::-1]


def partition(settings: StrategySettings, weights: Weights) -> int:
    """The elements of the trained weights that one rank steps."""
    return -(-weights.trained // settings.shards)


def largest_sub_group(settings: StrategySettings, weights: Weights) -> int:
    """The most elements that stage 3 steps at once. It closes a sub-group with the weight that fills it."""
    overfilled = options(settings).sub_group_size + weights.largest_trained // settings.shards
    return min(partition(settings, weights), overfilled)


def step_temporary_width(settings: StrategySettings) -> int:
    """The optimizer's temporary bytes for each element that it steps. It sees a partition as one fp32 tensor."""
    optimizer = settings.optimizer
    return SINGLE * max(optimizer.foreach_temporaries, optimizer.tensor_temporaries)


def buckets_per_pass(settings: StrategySettings, weights: Weights) -> float:
    """About how many buckets one backward reduces."""
    return 1 + weights.trained / max(options(settings).reduce_bucket_size, weights.largest_trained, 1)


def optimizer_host_traffic(settings: StrategySettings, weights: Weights, passes: int) -> float:
    """The bytes that an offloaded optimizer moves: each pass's gradients out, and the stepped weights back."""
    if not settings.optimizer_on_host:
        return 0
    return (passes + 1) * (weights.trained * settings.recipe.widths.trained) / settings.shards
