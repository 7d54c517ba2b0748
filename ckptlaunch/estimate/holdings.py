"""Gather all that one rank holds: the ingredients from which each phase's peak is put together."""

from typing import NamedTuple

from ckptlaunch.estimate import margin
from ckptlaunch.estimate.activations import Activations, activations_of, inference_of, offloaded_checkpoints
from ckptlaunch.estimate.frozen_models import FrozenModel, Role, Timing, frozen_models
from ckptlaunch.estimate.strategies import footprint_of, frozen_footprint_of
from ckptlaunch.estimate.strategies.footprint import Footprint, FrozenFootprint, Inference
from ckptlaunch.estimate.strategies.strategy_settings import StrategySettings, settings_for
from ckptlaunch.estimate.workload import Workload, workload_for
from ckptlaunch.models.resolve import Shapes
from ckptlaunch.spec import Spec
from ckptlaunch.spec.widths import SINGLE


class FrozenHoldings(NamedTuple):
    model: FrozenModel
    footprint: FrozenFootprint
    resident: int  # its weights, unless they are gone before training starts
    tensors: Inference  # what its pass holds, with any logits that wait for it

    @property
    def pass_peak(self) -> int:
        """The most that it holds, with the weights of its own that are gathered."""
        return max(self.tensors.beside(self.footprint.gathered))


class Holdings(NamedTuple):
    spec: Spec
    workload: Workload
    settings: StrategySettings
    checkpointed: int  # layers
    offloaded: int  # checkpoints

    activations: Activations
    footprint: Footprint
    frozen: list[FrozenHoldings]

    frozen_weights: int
    workspace: int
    image_batches: int
    resident: int  # all that stays from one step to the next: weights, optimizer state, workspaces and images


def holdings_of(spec: Spec, shapes: Shapes, *, kernel_scratch: bool, under_run: bool = True) -> Holdings:
    layout = spec.layout
    workload = workload_for(spec, shapes.trained, kernel_scratch=kernel_scratch)
    checkpointed = layout.checkpointed_layers(shapes.trained.layers)
    offloaded = offloaded_checkpoints(workload, checkpointed) if layout.offload.activations else 0
    settings = settings_for(spec, workload.recipe, under_run=under_run)
    footprint = footprint_of(settings)
    frozen = [
        _frozen_holdings(spec, model, settings, workload) for model in frozen_models(spec, workload, shapes)
    ]
    frozen_weights = sum(each.resident for each in frozen)
    workspace = margin.blas_workspace(spec.machine.gpu) if kernel_scratch else 0
    image_batches = _image_batches(spec, workload) if kernel_scratch else 0  # a trace does not see the loader
    return Holdings(
        spec=spec,
        workload=workload,
        settings=settings,
        checkpointed=checkpointed,
        offloaded=offloaded,
        activations=activations_of(
            workload,
            checkpointed,
            offloaded=offloaded,
            overlaps=layout.offload_overlap,
            under_fsdp1=layout.uses_fsdp1,
        ),
        footprint=footprint,
        frozen=frozen,
        frozen_weights=frozen_weights,
        workspace=workspace,
        image_batches=image_batches,
        resident=footprint.weights
        + footprint.optimizer
        + frozen_weights
        + workspace
        + image_batches
        + spec.training.extra_resident,
    )


def _image_batches(spec: Spec, workload: Workload) -> int:
    """The pixels that wait on the card. A Trainer moves all of a step's batches there before the first pass."""
    vision = workload.recipe.shape.vision
    if vision is None or not workload.images:
        return 0
    batches = 1 if spec.training.is_own_loop else spec.steps_per_generation or spec.grad_accum
    return batches * workload.images * vision.input_bytes(workload.image_pixels)


def _frozen_holdings(
    spec: Spec, model: FrozenModel, settings: StrategySettings, trained: Workload
) -> FrozenHoldings:
    footprint = FrozenFootprint()
    if model.has_own_weights:
        own_settings = settings._replace(recipe=model.workload.recipe)
        footprint = frozen_footprint_of(own_settings, is_reference=model.is_reference)
    has_waiting_logits = model.role is Role.TEACHER and model.workload.loss == "none"
    waiting_logits = trained.tokens * trained.recipe.shape.vocab * SINGLE if has_waiting_logits else 0
    tensors = inference_of(model.workload).beside(Inference.throughout(waiting_logits))
    is_dropped = model.timing is Timing.BEFORE_TRAINING and spec.training.teacher is None
    resident = 0 if is_dropped else footprint.weights
    return FrozenHoldings(model=model, footprint=footprint, resident=resident, tensors=tensors)
