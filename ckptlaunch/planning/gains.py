"""What other kernels would gain. They are never chosen: each needs a package, or time before the first step."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ckptlaunch.common.errors import InputError
from ckptlaunch.estimate.liger import liger_layers_of
from ckptlaunch.models.resolve import Shapes
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.planning.rules.cautions import runs_flash_attention_3
from ckptlaunch.planning.search import Candidate, estimated
from ckptlaunch.spec import Spec
from ckptlaunch.spec.job_keys import with_keys
from ckptlaunch.spec.widths import HALF


class Gain(NamedTuple):
    change: dict[str, Any]  # to the plan's job, whose setup stays
    required_bytes: int
    relative_speed: float
    cost: str


def faster_kernels(spec: Spec, shape: ModelShape) -> Iterator[tuple[dict[str, Any], str]]:
    """The changes of kernels that could work for a job and that are counted, each with what it costs."""
    training, gpu = spec.training, spec.machine.gpu
    if gpu.is_cpu:
        return
    with_liger = replace(training, kernels="liger")
    if training.kernels != "liger" and any(liger_layers_of(with_liger, shape.model_type)):
        yield {"kernels": "liger"}, "needs liger-kernel"
    if not training.compile:
        yield {"compile": True}, "compiles before step 1"
    computes_in_16_bits = spec.widths.autocast or spec.widths.weights == HALF
    can_use_flash = computes_in_16_bits and spec.layout.context_parallel == 1
    if runs_flash_attention_3(gpu) and can_use_flash and training.attention != "flash3":
        yield {"attention": "flash3"}, "needs FlashAttention 3"


def gains(chosen: Candidate, shapes: Shapes) -> Iterator[Gain]:
    """What each such change makes of the chosen setup."""
    for change, cost in faster_kernels(chosen.spec, shapes.trained):
        try:
            other = estimated(with_keys(chosen.spec, change), shapes)
        except InputError:  # a traced model may not run with them
            continue
        speed = round(chosen.speed.step_seconds / other.speed.step_seconds, 3)
        yield Gain(change, other.memory.required_bytes, speed, cost)
