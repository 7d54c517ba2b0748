"""What other kernels would gain. They are never chosen: each needs a package, or time before the first step."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ckptlaunch.common.errors import InputError
from ckptlaunch.models.resolve import Shapes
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


def faster_kernels(spec: Spec) -> Iterator[tuple[dict[str, Any], str]]:
    """The changes of kernels that could work for a job, each with what it costs."""
    training, gpu = spec.training, spec.machine.gpu
    if gpu.is_cpu:
        return
    if training.kernels != "liger":
        yield {"kernels": "liger"}, "needs liger-kernel"
    if not training.compile:
        yield {"compile": True}, "compiles before step 1"
    computes_in_16_bits = spec.widths.autocast or spec.widths.weights == HALF
    can_use_flash = computes_in_16_bits and spec.layout.context_parallel == 1
    if runs_flash_attention_3(gpu) and can_use_flash and training.attention != "flash3":
        yield {"attention": "flash3"}, "needs FlashAttention 3"


def gains(chosen: Candidate, shapes: Shapes) -> Iterator[Gain]:
    """Each such change in the chosen setup, unless the estimate finds no difference for this model."""
    for change, cost in faster_kernels(chosen.spec):
        try:
            other = estimated(with_keys(chosen.spec, change), shapes)
        except InputError:  # a traced model may not run with them
            continue
        speed = round(chosen.speed.step_seconds / other.speed.step_seconds, 3)
        if speed > 1 or other.memory.required_bytes < chosen.memory.required_bytes:
            yield Gain(change, other.memory.required_bytes, speed, cost)
