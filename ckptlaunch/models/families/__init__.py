"""The model families whose code the estimator follows. Each is one entry in one of these files' tables."""

from collections.abc import Mapping
from typing import Any

from ckptlaunch.models.families.gpt_like import GPT_FAMILIES
from ckptlaunch.models.families.llama_variants import LLAMA_FAMILIES
from ckptlaunch.models.families.with_towers import VISION_FAMILIES
from ckptlaunch.models.shape import ModelShape

FAMILIES = LLAMA_FAMILIES | GPT_FAMILIES | VISION_FAMILIES  # by `model_type`


def known_shape(name: str, values: Mapping[str, Any]) -> ModelShape | None:
    """The shape that a config describes, or None if the estimator does not follow that architecture or variant."""
    family = FAMILIES.get(str(values.get("model_type")))
    return family.shape(name, values) if family else None
