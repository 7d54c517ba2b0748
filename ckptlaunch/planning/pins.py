"""The choices that the user has made, which the search must keep."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ckptlaunch.common.errors import InputError, did_you_mean
from ckptlaunch.estimate.recipe import adapter_placement
from ckptlaunch.job.choices import CheckpointFormat, Checkpointing, Dtype, Loss, Offload
from ckptlaunch.job.schema import spelled
from ckptlaunch.job.strategies import Backend, Strategy
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.planning.sample_images import refuse_impossible_images
from ckptlaunch.spec import Spec, Training

if TYPE_CHECKING:
    from ckptlaunch.libraries.loop_hazards import Hazard

SPLIT_KEYS = ("micro_batch", "grad_accum")  # at a given global batch, each follows from the other


@dataclass(frozen=True, kw_only=True)
class Pins:
    """Each field is the job key of the same name. None leaves it to the search."""

    strategy: Strategy | None = None
    backend: Backend | None = None
    micro_batch: int | None = None
    grad_accum: int | None = None
    activation_checkpointing: Checkpointing | None = None
    offload: Offload | None = None
    sync_each_batch: bool | None = None
    dtype: Dtype | None = None
    master_weights: bool | None = None
    loss: Loss | None = None
    mlp_tiles: int | None = None
    context_parallel: int | None = None
    checkpoint_format: CheckpointFormat | None = None

    # These two are no job keys.
    ruled_out: Mapping[str, str] = field(default_factory=dict)  # keys to leave switched off, with the reason
    hazards: tuple["Hazard", ...] = ()  # the lines of a hand-written loop that limit its strategies

    @property
    def pins_the_split(self) -> bool:
        return self.micro_batch is not None or self.grad_accum is not None

    @property
    def pins_everything(self) -> bool:
        """Whether nothing is left to search, so that the job is estimated as it stands."""
        return self.pins_the_split and None not in (
            self.strategy,
            self.activation_checkpointing,
            self.offload,
        )

    def has(self, key: str) -> bool:
        return getattr(self, key, None) is not None

    def leaves_open(self, key: str) -> bool:
        """Whether the search may switch on a reformulation, or sharded checkpoints."""
        return not (self.has(key) or key in self.ruled_out or self.pins_everything)


def refuse_contradictions(spec: Spec, pins: Pins, shape: ModelShape | None) -> None:
    """Raises InputError for a job that cannot be asked for at all. `spec` is the job with only its pins applied."""
    if pins.strategy:
        _refuse_for_strategy(spec, pins.strategy, pins.backend)
    _refuse_for_checkpointing(spec, pins.activation_checkpointing, shape)
    training = spec.training
    if training.task.needs_teacher and training.teacher is None:
        raise InputError(
            f"task {training.task.name} needs a teacher. Add --teacher with its size, name or folder."
        )
    if shape:
        refuse_impossible_images(training, shape)
    if shape and training.has_adapters:
        _refuse_unmatched_targets(training, shape)


def _refuse_for_strategy(spec: Spec, strategy: Strategy, backend: Backend | None) -> None:
    name, offload = strategy.name, spec.layout.offload
    if strategy.one_process and spec.machine.gpus > 1:
        raise InputError(
            f"strategy {name} uses one GPU, and gpus is {spec.machine.gpus}. Use ddp, or --gpus 1."
        )
    if backend and strategy.backend is not backend:
        raise InputError(f"strategy {name} is not in backend {backend}. Remove one of them.")
    if offload.moves_state and not strategy.state_offloads:
        raise InputError(
            f"strategy {name} cannot offload {spelled(offload.names)}. Use fsdp or zero3, or leave it open."
        )
    if offload.params and not strategy.can_offload_params:
        raise InputError(f"strategy {name} cannot offload params. Use zero3 or fsdp.")


def _refuse_for_checkpointing(spec: Spec, layers: Checkpointing | None, shape: ModelShape | None) -> None:
    layout = spec.layout
    if layers == "none" and layout.offload.activations:
        raise InputError(
            "offload activations moves checkpoints, and activation_checkpointing is none. Remove one."
        )
    # A hand-written loop may have an offload of its own, which the job only describes.
    if layout.reentrant and layout.offload.activations and not spec.training.is_own_loop:
        raise InputError(
            "offload activations needs non-reentrant checkpointing. Remove reentrant, or the offload."
        )
    if layout.reentrant and isinstance(layers, int):
        raise InputError(
            "reentrant checkpointing is all or nothing. Use activation_checkpointing full or none."
        )
    if shape and isinstance(layers, int) and layers > shape.layers:
        raise InputError(
            f"activation_checkpointing is {layers} layers, and {shape.name} has {shape.layers}. Use full."
        )


def _refuse_unmatched_targets(training: Training, shape: ModelShape) -> None:
    if not adapter_placement(training, shape).attached:
        names = shape.linear_names
        raise InputError(
            f"lora_targets: {shape.name} has no layer named {spelled(training.lora_targets)}."
            f"{did_you_mean(training.lora_targets[0], names)} Use all-linear, or some of {', '.join(names)}."
        )
