"""A frozen model beside the trained one: a distillation teacher, or DPO's reference."""

from typing import NamedTuple

from ckptlaunch.estimate.activations import inference_peak, profiles_of
from ckptlaunch.estimate.profile import Work
from ckptlaunch.estimate.recipe import Workload, attention_used, family_of, frozen_recipe
from ckptlaunch.estimate.weights import weights_of
from ckptlaunch.job import Job
from ckptlaunch.models.shape import ModelShape


class SecondModel(NamedTuple):
    resident: int = 0
    forward_peak: int = 0  # on top of what the trained model holds for its backward
    host: int = 0
    host_load: int = 0
    work: Work = Work()


def second_model(job: Job, workload: Workload, teacher: ModelShape | None) -> SecondModel:
    if teacher is None and job.task != "dpo":
        return SecondModel()
    # With adapters, DPO's reference is the trained model with its adapters switched off.
    separate = teacher is not None or job.mode == "full"
    recipe = frozen_recipe(workload.recipe, teacher or workload.recipe.shape) if separate else workload.recipe
    loss = workload.loss if job.task == "dpo" else "logits"
    frozen = workload._replace(
        recipe=recipe, attention=attention_used(job, recipe.shape), loss=loss, keep_logits=False
    )
    work = Work(*map(sum, zip(*(profile.work for profile in profiles_of(frozen, 0, False)), strict=True)))
    # The student's logits wait while a teacher runs.
    peak = inference_peak(frozen) + 4 * workload.tokens * workload.recipe.shape.vocab * (job.task != "dpo")
    if not separate:
        return SecondModel(forward_peak=peak, work=work)

    weights, widths = weights_of(recipe), recipe.widths
    stored, local_ranks = weights.stored_bytes(widths.frozen, 0) + weights.scales, job.gpus // job.nodes
    if job.strategy == "zero3":
        offloaded = "params" in job.offload
        shard, gathered = stored // job.gpus, 2 * weights.largest * widths.weights
        return SecondModel(
            shard * (not offloaded), peak + gathered, local_ranks * shard * offloaded, stored, work
        )
    if job.task == "dpo" and family_of(job.strategy) == "fsdp":
        # TRL shards a reference as one unit under FSDP2, so it is gathered whole and then copied out.
        whole = weights.stored_bytes(widths.weights, 0)
        gathered = 2 * whole if job.fsdp_version == 2 else 4 * whole // len(weights.units)
        # Without resharding after forward it stays gathered, as no backward comes to release it.
        stays = whole * (job.strategy == "fsdp-grad-op")
        return SecondModel(
            stored // job.gpus + stays, peak + max(gathered - stays, 0), 0, local_ranks * stored, work
        )
    return SecondModel(stored, peak, 0, local_ranks * stored, work)
