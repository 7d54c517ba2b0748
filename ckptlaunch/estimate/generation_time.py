"""The time of one generation. Each new token reads all the weights and the cache, so bandwidth bounds it."""

import math

from ckptlaunch.estimate import rates, vllm
from ckptlaunch.estimate.generation import decoding_work, generation_of, prefill_work
from ckptlaunch.estimate.profile import Work
from ckptlaunch.estimate.strategies import traffic_of
from ckptlaunch.estimate.strategies.strategy_settings import StrategySettings, stored_bytes
from ckptlaunch.estimate.weights import weights_of
from ckptlaunch.estimate.workload import Workload
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.spec import Spec
from ckptlaunch.spec.widths import HALF

_REDUCTIONS_PER_LAYER = 2  # of tensor parallelism: after attention, and after the MLP
_PASSES_OF_TRAINING = 2  # a strategy's traffic is that of forward and backward together


def generation_seconds(spec: Spec, trained: Workload, settings: StrategySettings) -> float:
    """Every completion is taken to reach its full length."""
    shape = trained.recipe.shape
    if spec.training.vllm == "none":
        return _by_transformers(spec, trained, settings)
    return _by_vllm(spec, trained) + _sending_weights(spec, shape, settings)


def _by_transformers(spec: Spec, trained: Workload, settings: StrategySettings) -> float:
    gpu = rates.as_measured(spec.machine)
    generation = generation_of(spec, trained, spec.generated_per_rank)
    efficiency = rates.efficiency_of(spec.training, generation.prefill, gpu)
    recipe = settings.recipe
    weights = weights_of(recipe).stored_bytes(recipe.widths.weights, recipe.gradient_width)

    strategy = spec.layout.strategy
    gathers_once = strategy.keeps_gathered_weights or (
        strategy.partitions_on_load and spec.layout.gather_for_generation
    )
    gathers_for_each_token = strategy.shards_weights and not gathers_once
    gathering = _gathering_seconds(spec, settings, weights) if strategy.shards_weights else 0
    traffic = traffic_of(settings, 1)
    hooks = traffic.hooks / _PASSES_OF_TRAINING if gathers_for_each_token or strategy.uses_fsdp else 0

    decoding = decoding_work(generation)._replace(weight_bytes_read=weights)
    one_token = rates.seconds_of(decoding, gpu, efficiency, hooks=hooks)
    if gathers_for_each_token:  # Python waits for neither, so the longer of the two counts
        one_token = max(
            one_token, gathering + rates.seconds_of(decoding._replace(kernels=0), gpu, efficiency)
        )
    prefill = rates.seconds_of(prefill_work(generation), gpu, efficiency) + gathering
    return prefill + generation.completion * one_token


def _gathering_seconds(spec: Spec, settings: StrategySettings, size: int) -> float:
    machine = spec.machine
    between_ranks = size * rates.ring_seconds_per_byte(machine, settings.shards)
    copying = rates.seconds_of(
        Work(bytes_written=size), machine.gpu, rates.EFFICIENCY[machine.gpu.generation]
    )
    from_the_host = (
        size / settings.shards / (machine.host_link * rates.GIGA) if settings.weights_on_host else 0
    )
    return between_ranks + copying + from_the_host


def _by_vllm(spec: Spec, trained: Workload) -> float:
    """It works through its rows in waves of as many as its cache holds, with no Python between kernels."""
    gpu = rates.as_measured(spec.machine)
    shape = trained.recipe.shape
    engine = vllm.engine_of(spec, shape)
    cards = spec.layout.vllm_tensor_parallel or 1
    training = spec.training
    at_once = max(engine.sequences(spec.layout.vllm_memory or vllm.LARGEST_SHARE), 1)
    waves = math.ceil(engine.rows / at_once)

    completion = training.completion_len or 0
    mean_share_of_the_cache = 1 - completion / training.seq_len / 2
    cache_read = engine.rows * engine.per_sequence * mean_share_of_the_cache
    reading = completion * (waves * engine.weights + cache_read) / rates.memory_rate(gpu)

    one_prompt = generation_of(spec, trained, rows=1)
    work = prefill_work(one_prompt)
    flops_per_token = (
        work.half_flops + work.single_flops + work.half_grouped_flops
    ) / one_prompt.prefill.tokens
    prompts = engine.rows / (training.num_generations or 1)  # a group shares its prompt's cache
    tokens = prompts * training.prompt_len + engine.rows * completion
    products = Work(half_flops=tokens * flops_per_token / cards)
    computing = rates.seconds_of(products, gpu, rates.EFFICIENCY[gpu.generation])

    reductions = _REDUCTIONS_PER_LAYER * shape.layers
    latency = completion * waves * reductions * rates.COLLECTIVE_SECONDS * (cards - 1).bit_length()
    reduced = 2 * reductions * tokens * shape.hidden * HALF * rates.ring_seconds_per_byte(spec.machine, cards)
    return reading + computing + latency + reduced


def _sending_weights(spec: Spec, shape: ModelShape, settings: StrategySettings) -> float:
    size = stored_bytes(settings.recipe, weights_of(settings.recipe))
    gathering = _gathering_seconds(spec, settings, size) if spec.layout.strategy.shards_weights else 0
    rate = (
        rates.memory_rate(spec.machine.gpu)
        if spec.training.colocates_vllm
        else rates.slowest_link(spec.machine, 1)
    )
    return gathering + shape.parameters * HALF / rate
