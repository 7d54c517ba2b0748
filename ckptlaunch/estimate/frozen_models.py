"""The models that a job runs and does not train: a distillation teacher, or DPO's reference."""

from typing import NamedTuple

from ckptlaunch.estimate.liger import NO_LIGER_LAYERS
from ckptlaunch.estimate.recipe import Recipe, frozen_recipe
from ckptlaunch.estimate.workload import Workload, attention_used
from ckptlaunch.models.resolve import Shapes
from ckptlaunch.spec import Training


class FrozenModel(NamedTuple):
    workload: Workload  # its pass over each training batch, without gradients
    has_own_weights: bool
    # A reference runs once the trained model's log-probabilities are made, and is wrapped as that model is.
    # Any other runs while the trained model's logits wait, and only ZeRO-3 shards it.
    is_reference: bool


def frozen_models(training: Training, trained: Workload, shapes: Shapes) -> list[FrozenModel]:
    """Lists the frozen models of a job whose trained model runs the workload `trained`."""
    named = shapes.frozen[training.teacher] if training.teacher else None
    models = []
    if training.reference != "none":
        # With adapters, the reference is the trained model with its adapters switched off.
        has_own_weights = named is not None or not training.has_adapters
        recipe = frozen_recipe(trained.recipe, named or shapes.trained) if has_own_weights else trained.recipe
        workload = _same_batch(training, trained, recipe)
        models.append(FrozenModel(workload=workload, has_own_weights=has_own_weights, is_reference=True))
    elif named:
        workload = _same_batch(training, trained, frozen_recipe(trained.recipe, named))._replace(loss="none")
        models.append(FrozenModel(workload=workload, has_own_weights=True, is_reference=False))
    return models


def _same_batch(training: Training, trained: Workload, recipe: Recipe) -> Workload:
    return trained._replace(
        recipe=recipe,
        attention=attention_used(training, recipe.shape),
        keep_logits=False,
        liger=NO_LIGER_LAYERS,
        compiled=False,
        mlp_tiles=1,
        hub_kernels=False,  # it never changes to training mode, which is when a model on a card gets its kernels
    )
