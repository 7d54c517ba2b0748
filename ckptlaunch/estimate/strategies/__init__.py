"""What each strategy holds and moves. A strategy's properties pick its formula, which is one file here."""

from functools import lru_cache
from typing import Protocol

from ckptlaunch.estimate.strategies import fsdp1, fsdp2, replicated, zero3, zero12
from ckptlaunch.estimate.strategies.footprint import Footprint, FrozenFootprint, Traffic
from ckptlaunch.estimate.strategies.strategy_settings import StrategySettings
from ckptlaunch.estimate.weights import Weights, weights_of


class Formula(Protocol):
    """The functions of a strategy's file."""

    def footprint(self, settings: StrategySettings, weights: Weights) -> Footprint:
        """What it holds of the model that is trained."""

    def frozen_footprint(
        self, settings: StrategySettings, weights: Weights, *, is_reference: bool
    ) -> FrozenFootprint:
        """What it holds of a model that only runs forward."""

    def traffic(self, settings: StrategySettings, weights: Weights, passes: int) -> Traffic:
        """What it moves in an optimizer step."""


def _formula(settings: StrategySettings) -> Formula:
    strategy = settings.strategy
    if not strategy.is_sharded:
        return replicated
    if strategy.uses_fsdp and settings.fsdp_version == 1:
        return fsdp1
    if strategy.uses_fsdp:
        return fsdp2
    if strategy.uses_deepspeed and strategy.shards_weights:
        return zero3
    if strategy.uses_deepspeed:
        return zero12
    raise NotImplementedError(f"{__name__} has no formula for {strategy.name}'s backend, {strategy.backend}.")


@lru_cache(maxsize=256)
def footprint_of(settings: StrategySettings) -> Footprint:
    return _formula(settings).footprint(settings, weights_of(settings.recipe))


@lru_cache(maxsize=256)
def frozen_footprint_of(settings: StrategySettings, *, is_reference: bool) -> FrozenFootprint:
    return _formula(settings).frozen_footprint(
        settings, weights_of(settings.recipe), is_reference=is_reference
    )


@lru_cache(maxsize=256)
def traffic_of(settings: StrategySettings, passes: int) -> Traffic:
    return _formula(settings).traffic(settings, weights_of(settings.recipe), passes)
