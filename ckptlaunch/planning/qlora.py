"""Weigh QLoRA against LoRA. Sharding shrinks what quantising saves, while its overheads stay."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ckptlaunch.common.units import gib
from ckptlaunch.estimate.memory import estimate_memory
from ckptlaunch.models.resolve import Shapes
from ckptlaunch.planning.search import Candidate
from ckptlaunch.spec import Spec
from ckptlaunch.spec.job_keys import with_keys

# A script prepares its model for k-bit training only when it quantises it.
AS_LORA = {"mode": "lora", "quant": None, "kbit_upcast": False}
# QLoRA is slower and loses precision, so it has to save at least this share of LoRA's memory to be worth it.
_WORTHWHILE_SHARE = 0.2


class Saving(NamedTuple):
    bytes: int
    share: float  # of what LoRA needs


def qlora_saving(spec: Spec, shapes: Shapes) -> Saving:
    """What a QLoRA job needs less than LoRA in the same layout."""
    quantised = estimate_memory(spec, shapes).required_bytes
    plain = estimate_memory(with_keys(spec, AS_LORA), shapes).required_bytes
    return Saving(bytes=plain - quantised, share=1 - quantised / plain)


def poor_saving_warning(
    chosen: Candidate, shapes: Shapes, plan_lora: Callable[[], Candidate | None]
) -> Iterator[str]:
    """Says so where QLoRA saves too little. `plan_lora` gives LoRA's best layout, if one fits."""
    spec = chosen.spec
    if not spec.training.is_quantised or shapes.trained.quantization is not None:
        return
    if spec.layout.offload.params:
        return  # its saving is then in host memory and in traffic
    saving = qlora_saving(spec, shapes)
    if saving.share >= _WORTHWHILE_SHARE:
        return
    if saving.bytes > 0:
        verdict = f"QLoRA saves only {gib(saving.bytes)} here."
    else:
        verdict = f"QLoRA takes {gib(-saving.bytes)} more than LoRA here."
    if (lora := plan_lora()) is None:
        yield f"{verdict} LoRA would need {gib(chosen.memory.required_bytes + saving.bytes)}, which does not fit."
        return
    gain = chosen.speed.step_seconds / lora.speed.step_seconds
    yield (
        f"{verdict} --mode lora would need {gib(lora.memory.required_bytes)}, run at "
        f"{gain:.2f}× the speed and keep 16-bit weights."
    )
