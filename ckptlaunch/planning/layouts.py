"""The layouts that the search may try: all that keep the pins and can work."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import gcd, isqrt

from ckptlaunch.common.errors import InputError
from ckptlaunch.job.choices import Offload
from ckptlaunch.job.schema import spelled
from ckptlaunch.job.strategies import STRATEGIES, Backend, Strategy
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.planning.loop_sharding import safe_for_loop
from ckptlaunch.planning.pins import Pins
from ckptlaunch.planning.rules.job_rule import ModeNotAllowedError
from ckptlaunch.planning.rules.obstacles import obstacle
from ckptlaunch.spec import Spec


def placements(
    spec: Spec, pins: Pins, shape: ModelShape | None, excluded: Mapping[Backend, str]
) -> list[Spec]:
    """The job under each strategy and offload, which together decide where its state is kept.

    Those that cannot work, or that give other master weights than are wanted, are left out unless no other remains.
    """
    allowed = [
        each for each in _all_placements(spec, pins, shape) if each.layout.strategy.backend not in excluded
    ]
    if not allowed:
        strategy = pins.strategy.name if pins.strategy else pins.backend
        why = next(iter(excluded.values()), "no strategy offers it")
        raise InputError(
            f"Nothing can run strategy {strategy or 'any'} with offload {spelled(spec.layout.offload.names)}: {why}."
        )
    working = _least_obstructed(allowed, shape)
    # TRL's 16-bit adapters over a quantised model are the script's own choice of precision.
    usual = not spec.training.has_half_adapters
    wanted = usual if pins.master_weights is None else pins.master_weights
    as_wanted = [each for each in working if each.master_weights == wanted]
    if not as_wanted and pins.master_weights is not None:
        training, layout = working[0].training, working[0].layout
        raise InputError(
            f"master_weights is {spelled(wanted)}, but {training.mode} under {layout.strategy.name} with dtype "
            f"{layout.dtype} and mixed_precision {training.mixed_precision} gives the opposite. "
            "Leave master_weights out, or change those."
        )
    return as_wanted or working


def _least_obstructed(allowed: list[Spec], shape: ModelShape | None) -> list[Spec]:
    problems = [obstacle(each, shape) for each in allowed]
    clear = [each for each, problem in zip(allowed, problems, strict=True) if problem is None]
    doubtful = [
        each for each, problem in zip(allowed, problems, strict=True) if problem and not problem.is_refused
    ]
    if not (clear or doubtful):
        refused = next(filter(None, problems))
        if refused.is_of_the_mode:
            raise ModeNotAllowedError(
                f"mode {allowed[0].training.mode} cannot work: {refused.what}. {refused.flag_fix}"
            )
        raise InputError(f"As pinned, this cannot work: {refused.what}. {refused.flag_fix}")
    return clear or doubtful


def _all_placements(spec: Spec, pins: Pins, shape: ModelShape | None) -> Iterator[Spec]:
    may_load_in_fp32 = (
        pins.dtype is None and pins.master_weights is not False and not spec.training.has_adapters
    )
    for strategy in _strategies(spec, pins):
        for offload in _offloads(spec, pins, strategy):
            placed = spec.with_layout(strategy=strategy, offload=offload)
            if may_load_in_fp32 and _needs_fp32_weights(placed, shape):
                placed = placed.with_layout(dtype="fp32")
            yield placed


def _needs_fp32_weights(placed: Spec, shape: ModelShape | None) -> bool:
    """Whether a full fine-tune would lose precision if its weights were loaded in 16 bits."""
    if placed.layout.strategy.uses_deepspeed:
        return not placed.training.is_mixed  # with mixed precision, the engine casts them in any case
    would_round_the_checkpoint = shape is not None and shape.stored_dtype == "fp32"
    return would_round_the_checkpoint or not placed.master_weights


def _strategies(spec: Spec, pins: Pins) -> list[Strategy]:
    strategies = [strategy for strategy in STRATEGIES.values() if _is_useful(strategy, spec)]
    if pins.strategy:
        strategies = [pins.strategy]
    elif pins.backend:
        strategies = [strategy for strategy in strategies if strategy.backend is pins.backend]
    return safe_for_loop(spec, pins, strategies) if spec.training.is_own_loop else strategies


def _is_useful(strategy: Strategy, spec: Spec) -> bool:
    """Whether the strategy can do anything on this machine that a simpler one cannot."""
    machine = spec.machine
    if machine.gpus == 1:
        return strategy.useful_on_one_gpu
    if strategy.shards_within_node:
        return machine.nodes > 1 and machine.gpus_per_node > 1
    return not strategy.one_process


def _offloads(spec: Spec, pins: Pins, strategy: Strategy) -> list[Offload]:
    offloads = [Offload(), *strategy.state_offloads]
    if pins.activation_checkpointing != "none" and not spec.layout.reentrant:
        offloads += [replace(offload, activations=True) for offload in offloads]
    if pins.offload is None:
        return offloads
    # Where FSDP is asked for, half of its one switch is taken to mean the whole of it.
    is_asked_for = pins.strategy is not None or pins.backend is Backend.FSDP
    return [pins.offload] if is_asked_for or pins.offload in offloads else []


def micro_batches(spec: Spec, pins: Pins) -> list[int]:
    """The micro-batches that divide a rank's samples, from the smallest."""
    if pins.pins_the_split:
        return [spec.layout.micro_batch]
    # Each pass takes its rows from one generation.
    samples = gcd(spec.samples_per_rank, spec.generated_per_rank)
    small = [size for size in range(1, isqrt(samples) + 1) if samples % size == 0]
    sizes = sorted({*small, *(samples // size for size in small)})
    return [size for size in sizes if size >= spec.training.least_micro_batch] or sizes


def with_micro_batch(placed: Spec, pins: Pins, micro_batch: int) -> list[Spec]:
    """A placement at one micro-batch with each way of syncing gradients, the leaner first."""
    if pins.sync_each_batch is not None:
        syncs = [pins.sync_each_batch]
    elif micro_batch < placed.samples_per_rank and can_sync_each_pass(placed) and not pins.pins_everything:
        syncs = [True, False]
    else:
        syncs = [False]
    return [placed.with_layout(micro_batch=micro_batch, sync_each_batch=sync) for sync in syncs]


def can_sync_each_pass(spec: Spec) -> bool:
    """Whether syncing on every pass saves memory, and is ours to switch on."""
    if spec.layout.overwrites_synced_gradients:
        return False
    return spec.layout.strategy.uses_fsdp and not spec.training.is_own_loop


def can_shard_checkpoints(spec: Spec) -> bool:
    """Whether it is ours to have each rank save its own part. A hand-written loop saves in its own way."""
    return spec.layout.uses_fsdp2 and not spec.training.is_own_loop
