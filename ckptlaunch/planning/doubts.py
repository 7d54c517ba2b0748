"""All that is not understood about a job: in its script, its overrides and its own keys."""

from collections.abc import Iterator
from dataclasses import replace

from ckptlaunch.job.tasks import TASK_OF_TRL_TRAINER, UNMODELLED_TASK
from ckptlaunch.libraries.dequantising import DEQUANTISED_ON_LOAD
from ckptlaunch.libraries.optimizers import is_modelled
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.planning.request import Request
from ckptlaunch.spec import Spec

_OF_GENERATION = ("completion_len", "num_generations", "generation_batch", "iterations", "reward_models")


def not_understood(request: Request, spec: Spec, shape: ModelShape | None) -> tuple[str, ...]:
    """The flags, keys and classes that may move memory and are not counted, less those that the user vouches for."""
    names = [*request.found_unknown, *_in_the_overrides(spec)]
    if request.doubts:
        names = [*request.doubts.names, *names]
    training = spec.training
    own = request.script.own_parallelism if request.script else None
    if own and own.moves_the_model and spec.layout.strategy.shards_weights:
        names.append("model.to")  # the whole model may be on the GPU before the script shards it
    if not is_modelled(training.optimizer):
        names.append(training.optimizer)
    if not training.generates:  # by no trainer that is modelled
        names += [key for key in _OF_GENERATION if getattr(training, key)]
        names += [] if training.vllm == "none" else ["vllm"]
    elif not training.uses_trl:
        names.append("trainer")  # generation is counted as TRL does it
    if training.images and shape and shape.vision is None:
        names.append("images")  # it is not known how this tower cuts them up
    stored = shape.quantization if shape else None
    if stored and not stored.stays_packed and stored.method not in DEQUANTISED_ON_LOAD:
        names.append(stored.method)
    names_its_trainer = not TASK_OF_TRL_TRAINER.keys().isdisjoint((*names, *training.understood))
    if training.task is UNMODELLED_TASK and not names_its_trainer:
        names.append("task")
    return tuple(name for name in dict.fromkeys(names) if name not in training.understood)


def _in_the_overrides(spec: Spec) -> Iterator[str]:
    overrides = spec.overrides
    if not (overrides.accelerate or overrides.deepspeed):
        return
    from ckptlaunch.libraries.configs.key_classes import unknown_settings
    from ckptlaunch.libraries.configs.overrides import read_overrides

    strategy = spec.layout.strategy
    configs = read_overrides(overrides.accelerate, overrides.deepspeed, spec.layout.fsdp_version)
    in_use = replace(
        configs,
        fsdp=configs.fsdp if strategy.uses_fsdp else None,
        deepspeed=configs.deepspeed if strategy.uses_deepspeed else None,
    )
    yield from (setting.name for setting in unknown_settings(in_use))
