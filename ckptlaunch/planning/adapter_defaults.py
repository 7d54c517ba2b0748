"""The defaults that depend on where a job's adapters land in its model."""

from dataclasses import replace
from typing import Any

from ckptlaunch.estimate.recipe import adapter_placement
from ckptlaunch.job.origin import Origin
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.planning.draft import Draft
from ckptlaunch.spec import Training


def suited_to_the_model(training: Training, shape: ModelShape, draft: Draft) -> Training:
    """The training with those of our own defaults replaced that PEFT would refuse, or would not follow."""

    def is_default(key: str) -> bool:
        return draft.origins[key] is Origin.DEFAULT

    placement = adapter_placement(training, shape)
    if placement.refused and is_default("lora_targets"):
        targets = tuple(name for name in shape.linear_names if name not in shape.refused_targets)
        training = replace(training, lora_targets=targets)
        draft.notes += [
            f"lora_targets: {name} is left out, as {shape.refused_targets[name]}."
            for name in placement.refused
        ]
        placement = adapter_placement(training, shape)
    changes: dict[str, Any] = {}
    if placement.on_fused_experts and is_default("lora_dropout"):
        changes["lora_dropout"] = 0.0
        draft.notes.append("lora_dropout: 0, as PEFT has no dropout for adapters on fused experts.")
    if placement.on_tower and is_default("train_vision"):
        changes["train_vision"] = True
    return replace(training, **changes) if changes else training
