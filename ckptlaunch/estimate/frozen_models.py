"""The passes that a job runs without gradients: of a reference, a teacher, a reward model, or the trained model."""

from collections.abc import Iterator
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from ckptlaunch.estimate.liger import NO_LIGER_LAYERS
from ckptlaunch.estimate.recipe import Recipe, frozen_recipe
from ckptlaunch.estimate.workload import Workload, attention_used
from ckptlaunch.job.tasks import ReferencePass
from ckptlaunch.models.resolve import Shapes
from ckptlaunch.spec import Spec
from ckptlaunch.spec.widths import widths_as_loaded


class Role(StrEnum):
    """The values name a model's weights among the parts of a peak."""

    REFERENCE = "reference"  # it is wrapped as the trained model is. Only ZeRO-3 shards any other
    TEACHER = "teacher"
    REWARD = "reward_models"
    POLICY = "policy"  # the trained model itself


class Timing(Enum):
    BEFORE_TRAINING = auto()
    AFTER_GENERATION = auto()
    FOR_REWARDS = auto()
    BEFORE_FORWARD = auto()
    IN_THE_LOSS = auto()  # while the trained model's pass waits for backward


class FrozenModel(NamedTuple):
    workload: Workload  # one pass
    role: Role
    timing: Timing
    has_own_weights: bool
    passes_per_step: float

    @property
    def is_reference(self) -> bool:
        return self.role is Role.REFERENCE


def frozen_models(spec: Spec, trained: Workload, shapes: Shapes) -> list[FrozenModel]:
    """Lists the passes of a job whose trained model runs the workload `trained`."""
    training = spec.training
    models = list(_policy_without_gradients(spec, trained))
    if training.reference != "none":
        models.append(_reference(spec, trained, shapes))
    elif training.teacher:
        recipe = _unwrapped_recipe(spec, trained, shapes, training.teacher)
        workload = _same_batch(spec, trained, recipe)
        workload = workload._replace(loss="hidden" if trained.loss == "tiled_divergence" else "none")
        models.append(FrozenModel(workload, Role.TEACHER, Timing.IN_THE_LOSS, True, spec.grad_accum))
    for name in training.reward_models if training.generates else ():
        recipe = _unwrapped_recipe(spec, trained, shapes, name)._replace(labels=1)
        # It scores all of a rank's completions in one pass.
        workload = (
            _same_batch(spec, trained, recipe).with_batch(spec.generated_per_rank)._replace(loss="score")
        )
        models.append(FrozenModel(workload, Role.REWARD, Timing.FOR_REWARDS, True, spec.generations_per_step))
    return models


def _policy_without_gradients(spec: Spec, trained: Workload) -> Iterator[FrozenModel]:
    task = spec.training.task
    if task.scores_mismatched_pairs:
        yield FrozenModel(trained, Role.POLICY, Timing.BEFORE_FORWARD, False, spec.grad_accum)
    if spec.scores_old_policy:
        yield FrozenModel(
            trained, Role.POLICY, Timing.AFTER_GENERATION, False, _passes_over_completions(spec)
        )


def _passes_over_completions(spec: Spec) -> float:
    return spec.grad_accum / (spec.training.iterations or 1)


def _reference(spec: Spec, trained: Workload, shapes: Shapes) -> FrozenModel:
    training = spec.training
    named = shapes.frozen[training.teacher] if training.teacher else None
    # With adapters, the reference is the trained model with its adapters switched off.
    has_own_weights = named is not None or not training.has_adapters
    passes: float = spec.grad_accum
    if training.reference == "precomputed":
        timing, passes = Timing.BEFORE_TRAINING, 0
        # The trained model does it before its first step, unless FSDP has yet to shard that.
        has_own_weights = named is not None or (has_own_weights and spec.layout.strategy.uses_fsdp)
    elif training.task.reference_pass is ReferencePass.AFTER_GENERATION:
        timing, passes = Timing.AFTER_GENERATION, _passes_over_completions(spec)
    else:
        timing = Timing.IN_THE_LOSS
    if training.task.scores_mismatched_pairs:
        passes *= 2
    recipe = frozen_recipe(trained.recipe, named or shapes.trained) if has_own_weights else trained.recipe
    workload = _same_batch(spec, trained, recipe)._replace(adapters_are_off=recipe.adapters is not None)
    return FrozenModel(workload, Role.REFERENCE, timing, has_own_weights, passes)


def _unwrapped_recipe(spec: Spec, trained: Workload, shapes: Shapes, name: str) -> Recipe:
    """FSDP does not take such a model, so it stays as it was loaded. DeepSpeed gives it an engine."""
    recipe = frozen_recipe(trained.recipe, shapes.frozen[name])
    if spec.layout.strategy.uses_fsdp:
        return recipe._replace(widths=widths_as_loaded(spec.training, spec.layout.dtype))
    return recipe


def _same_batch(spec: Spec, trained: Workload, recipe: Recipe) -> Workload:
    return trained._replace(
        recipe=recipe,
        attention=attention_used(spec.training, recipe.shape),
        keep_logits=False,
        liger=NO_LIGER_LAYERS,
        compiled=False,
        mlp_tiles=1,
        hub_kernels=False,  # it never changes to training mode, which is when a model on a card gets its kernels
    )
