"""Decide a Trainer's evaluation batch. It stays the script's own unless it is too large and may be lowered."""

from collections.abc import Mapping
from typing import Any

from ckptlaunch.job.origin import Origin
from ckptlaunch.libraries.trainer_table import DEFAULT_EVAL_BATCH
from ckptlaunch.runtime import split_obstacles
from ckptlaunch.runtime.batch_split import agreed
from ckptlaunch.runtime.collator_trial import Trial, try_collator
from ckptlaunch.runtime.rank import Rank


def settle_evaluation_batch(rank: Rank, trainer: Any, dataset: Any) -> None:
    """Every rank must call this, before `dataset` is evaluated."""
    args, origin = trainer.args, rank.origins["eval_batch"]
    own, planned = args.per_device_eval_batch_size, rank.spec.eval_batch
    if own == planned:
        return
    if origin is Origin.FLAG and planned:
        args.per_device_eval_batch_size = planned
        return
    if own != DEFAULT_EVAL_BATCH and not origin.overrules_script:
        rank.confirm("eval_batch", own)
        return
    if own < planned:
        return
    with_own = rank.estimate(rank.spec.with_layout(eval_batch=own))
    is_too_large = with_own is not None and not with_own.memory.fits
    if planned and (is_too_large or origin.is_demand or origin.overrules_script):
        obstacle = agreed(_try(trainer, dataset, own, planned)).obstacle
        if obstacle is None:
            rank.say(
                f"eval_batch: {own} → {planned}, to fit. The loss that evaluation reports may move a little."
            )
            args.per_device_eval_batch_size = planned
            return
        rank.say(
            f"the script's own evaluation batch of {own} stands, as {obstacle}. "
            f"`--eval-batch {planned}` allows the plan's."
        )
    rank.note("eval_batch", own)


def _try(trainer: Any, dataset: Any, own: int, planned: int) -> Trial:
    if obstacle := split_obstacles.evaluation_obstacle(trainer):
        return Trial(obstacle)
    for each in dataset.values() if isinstance(dataset, Mapping) else [dataset]:
        if split_obstacles.is_stream(each):
            return Trial("its data is a stream")
        if (trial := try_collator(trainer, each, own, planned)).obstacle:
            return trial
    return Trial()
