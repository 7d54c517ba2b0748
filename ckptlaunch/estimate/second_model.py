"""A frozen model beside the trained one: a distillation teacher, or DPO's reference."""

from typing import NamedTuple

from ckptlaunch.estimate.activations import inference_peak, profiles_of
from ckptlaunch.estimate.profile import Work
from ckptlaunch.estimate.recipe import frozen_recipe
from ckptlaunch.estimate.weights import weights_of
from ckptlaunch.estimate.workload import Workload, attention_used
from ckptlaunch.models.resolve import Shapes
from ckptlaunch.spec import Spec


class SecondModel(NamedTuple):
    resident: int = 0
    forward_peak: int = 0  # on top of what the trained model holds for its backward
    host: int = 0
    host_load: int = 0
    work: Work = Work()


def second_model(spec: Spec, workload: Workload, shapes: Shapes) -> SecondModel:
    training, layout = spec.training, spec.layout
    teacher = shapes.frozen.get(training.teacher or "")
    if teacher is None and not training.task.has_reference:
        return SecondModel()
    # With adapters, DPO's reference is the trained model with its adapters switched off.
    separate = teacher is not None or not training.has_adapters
    recipe = frozen_recipe(workload.recipe, teacher or workload.recipe.shape) if separate else workload.recipe
    loss = workload.loss if training.task.has_reference else "logits"
    frozen = workload._replace(
        recipe=recipe, attention=attention_used(training, recipe.shape), loss=loss, keep_logits=False
    )
    work = Work(*map(sum, zip(*(profile.work for profile in profiles_of(frozen, 0, False)), strict=True)))
    # The student's logits wait while a teacher runs.
    peak = inference_peak(frozen) + 4 * workload.tokens * workload.recipe.shape.vocab * (
        not training.task.has_reference
    )
    if not separate:
        return SecondModel(forward_peak=peak, work=work)

    weights, widths = weights_of(recipe), recipe.widths
    stored, local_ranks = weights.stored_bytes(widths.frozen, 0) + weights.scales, spec.machine.gpus_per_node
    if layout.strategy.partitions_on_load:
        offloaded = layout.weights_on_host
        shard, gathered = stored // spec.mesh.ranks, 2 * weights.largest * widths.weights
        return SecondModel(
            shard * (not offloaded), peak + gathered, local_ranks * shard * offloaded, stored, work
        )
    if training.task.has_reference and layout.strategy.uses_fsdp:
        # TRL shards a reference as one unit under FSDP2, so it is gathered whole and then copied out.
        whole = weights.stored_bytes(widths.weights, 0)
        gathered = 2 * whole if layout.fsdp_version == 2 else 4 * whole // len(weights.units)
        # Without resharding after forward it stays gathered, as no backward comes to release it.
        stays = whole * layout.strategy.keeps_gathered_weights
        return SecondModel(
            stored // spec.mesh.ranks + stays, peak + max(gathered - stays, 0), 0, local_ranks * stored, work
        )
    return SecondModel(stored, peak, 0, local_ranks * stored, work)
