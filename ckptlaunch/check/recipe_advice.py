"""What to change in a recipe so that it fits or runs faster, and the least hardware that it needs."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from ckptlaunch.check.launch import Launch
from ckptlaunch.check.launch_request import launch_request
from ckptlaunch.check.own_words import PLACEMENT, change_text, edits_for
from ckptlaunch.common.errors import InputError
from ckptlaunch.common.units import gib
from ckptlaunch.estimate.memory import Memory, estimate_memory
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.strategies import Backend, leanest_strategy, zero_strategy
from ckptlaunch.libraries.zero_settings import as_overrides
from ckptlaunch.planning.ideas import Change
from ckptlaunch.planning.machine_defaults import GPUS_PER_NODE
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.planner import plan_request
from ckptlaunch.planning.request import Request
from ckptlaunch.planning.rules.obstacles import obstacle
from ckptlaunch.planning.search import TIE_MARGIN
from ckptlaunch.planning.suggestions import cards_to_suggest
from ckptlaunch.spec.job_keys import keys_of, with_keys

_BATCH_AND_CHECKPOINTING = ("micro_batch", "grad_accum", "activation_checkpointing")
_USUAL_COUNTS = tuple(2**power for power in range(1, 11))


class Advice(NamedTuple):
    """A change that the recipe can say, and that leaves what it trains alone."""

    change: Change  # of job keys
    plan: Plan  # of the recipe with that change


@lru_cache(maxsize=1)  # a finding and the summary both ask for it
def recipe_advice(launch: Launch) -> Advice | None:
    """The fastest setup with room, among those that need the least change of sharding. None if the recipe's is."""
    pinned = launch.plan
    if pinned is None or pinned.memory is None:
        return None
    if pinned.memory.has_room and pinned.not_understood:
        return None  # what is not understood may need that room
    for placement in _placements(launch, pinned):
        found = (_advice(launch, pinned, placement, amount) for amount in _checkpointing(pinned))
        roomy = [advice for advice in found if advice and advice.plan.estimated().memory.has_room]
        if best := min(roomy, key=lambda advice: _seconds(advice.plan), default=None):
            is_worth_it = not pinned.memory.has_room or _seconds(pinned) / _seconds(best.plan) > TIE_MARGIN
            return best if is_worth_it and best.change else None
    return None


def _seconds(plan: Plan) -> float:
    return plan.estimated().speed.step_seconds


def _checkpointing(pinned: Plan) -> tuple[str, ...]:
    return ("full",) if pinned.not_understood else ("none", "full")


def _placements(launch: Launch, pinned: Plan) -> Iterator[Change]:
    """The recipe's own sharding, and then ever leaner ones that it can name."""
    yield {}
    if launch.recipe is None or pinned.estimated().memory.has_room:
        return
    if launch.fsdp:
        yield {"offload": ("optimizer", "params")}
        return
    stocks = set(launch.recipe.framework.stock_deepspeed.values())
    for stock in sorted(stocks, key=lambda stock: (len(stock.offload), stock.stage, stock.offload)):
        if strategy := zero_strategy(stock.stage):
            settings = as_overrides(stock.config, strategy)
            yield {"strategy": strategy.name, "offload": stock.offload, "deepspeed": settings}


def _advice(launch: Launch, pinned: Plan, placement: Change, checkpointing: str) -> Advice | None:
    asked = {**placement, "activation_checkpointing": checkpointing}
    try:
        plan = plan_request(_with_open_split(launch, pinned).with_values(asked, Origin.CONFIG_FILES))
    except InputError:
        return None
    if obstacle(plan.spec, plan.shape) not in (None, obstacle(pinned.spec, pinned.shape)):
        return None  # it would bring a fault that the recipe does not have
    before, after = keys_of(pinned.spec), keys_of(plan.spec)
    advised = _BATCH_AND_CHECKPOINTING if launch.sharding_is_open else (*_BATCH_AND_CHECKPOINTING, *PLACEMENT)
    change = {key: after[key] for key in advised if after[key] != before[key]}
    return Advice(change, plan) if edits_for(launch, change) is not None else None


def _with_open_split(launch: Launch, pinned: Plan) -> Request:
    """The recipe's request, with its batch to be split afresh where the result cannot depend on that."""
    request = launch_request(launch, pinned.shape)
    training = pinned.spec.training
    counts_passes = launch.argument("steps_per_generation").given or not launch.has("trl_groups_span_passes")
    if not training.task.split_is_free or (training.task.can_generate and counts_passes):
        return request
    split = {"global_batch": training.global_batch, "micro_batch": None, "grad_accum": None}
    if pinned.not_understood:
        split["micro_batch"] = 1  # it leaves the most room for what is not counted
    return request.with_values(split, Origin.CONFIG_FILES)


def way_to_fit(launch: Launch) -> str | None:
    """A sentence in the recipe's own words: the advice, else the first suggestion that the recipe can say."""
    if advice := recipe_advice(launch):
        return f"To make it fit, {change_text(launch, advice.change)}."
    if launch.is_ddp and not (launch.recipe or launch.accelerate):
        return (
            "No launcher's config was given, so each GPU is taken to hold the whole model. If you shard it, "
            "give that config to check as well."
        )
    for suggestion in launch.plan.suggestions if launch.plan else ():
        if text := change_text(launch, suggestion.change):
            cost = " That changes what is trained." if suggestion.changes_training else ""
            return f"To make it fit, {text}.{cost}"
    return None


class Hardware(NamedTuple):
    """The least that a recipe or a shell script needs."""

    change: Change  # of the job keys that were assumed
    summary: str


@lru_cache(maxsize=1)
def least_hardware(launch: Launch) -> Hardware | None:
    """Where the card was assumed: the smallest card that holds the job, else the fewest of the assumed card."""
    plan = launch.plan
    if plan is None or plan.memory is None or not launch.assumes_the_card:
        return None
    machine, strategy = plan.spec.machine, plan.spec.layout.strategy
    part = "The part that is understood" if plan.not_understood else "As it is written, it"
    sentences = [f"{part} needs {need_on_each_gpu(plan)}."]
    if plan.job.vllm == "colocate":
        sentences.append(
            f"That includes vLLM's share of the {machine.gpu.name}, which is less on a smaller card."
        )
    change: Change = {}
    if card := _smallest_card(plan):
        sentences.append(
            f"It has room on a card of {gib(card['gpu_memory'])}, such as the {card['gpu_type']}."
        )
        change = {"gpu_type": card["gpu_type"]}
    else:
        sentences.append("No card is that large.")
    if not plan.memory.has_room_on_gpu and (found := _fewest_gpus(plan)):
        count, memory = found
        how = "It" if strategy.shards_weights else "Sharded with ZeRO-3, it"
        sentences.append(
            f"{how} fits on {count} × {machine.gpu.name}, with {gib(memory.required_bytes)} on each."
        )
        if launch.gpus is None and (strategy.shards_weights or launch.recipe is None):
            change = {"gpus": count}
    return Hardware(change, " ".join(sentences))


def need_on_each_gpu(plan: Plan) -> str:
    gpus = plan.spec.machine.gpus
    where = "one GPU" if gpus == 1 else f"each of {gpus} GPUs"
    return f"{gib(plan.estimated().memory.required_bytes)} on {where}"


def _memory_with(plan: Plan, change: Change) -> Memory:
    return estimate_memory(with_keys(plan.spec, change), plan.estimated().shapes)


def _smallest_card(plan: Plan) -> Change | None:
    need = plan.estimated().memory.peak_allocated_bytes
    for gpu in cards_to_suggest(plan.spec.training):
        card = {"gpu_type": gpu.name, "gpu_memory": gpu.memory}
        may_hold_it = gpu.memory > need or plan.job.vllm == "colocate"  # vLLM's share shrinks with the card
        if may_hold_it and _memory_with(plan, card).has_room_on_gpu:
            return card
    return None


def _fewest_gpus(plan: Plan) -> tuple[int, Memory] | None:
    """The first usual count on which each GPU has room for the recipe's own batch, once the weights are sharded."""
    job, gpus = plan.job, plan.spec.machine.gpus
    change: Change = {"grad_accum": job.grad_accum}
    if not plan.spec.layout.strategy.shards_weights:
        change |= {"strategy": leanest_strategy(Backend.DEEPSPEED).name, "accelerate": {}, "deepspeed": {}}
    for count in (count for count in _USUAL_COUNTS if count >= gpus):
        change |= {"gpus": count, "nodes": math.ceil(count / GPUS_PER_NODE)}
        if job.generation_batch:
            change["generation_batch"] = job.generation_batch // gpus * count
        if (memory := _memory_with(plan, change)).has_room_on_gpu:
            return count, memory
    return None
