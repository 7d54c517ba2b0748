"""Build a model from its config on the meta device, where tensors have shapes and no data."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers

from ckptlaunch.spec.widths import HALF, SINGLE
from ckptlaunch.weightless.cuda_paths import FLASH_STAND_IN

DTYPES = {HALF: torch.bfloat16, SINGLE: torch.float32}  # by width

# Each Auto class with transformers' table of the configs that it takes. The first that fits is used.
_LANGUAGE_MODELS = {
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForMaskedLM": "MODEL_FOR_MASKED_LM_MAPPING",
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
}


def model_class(config: Any, scores: bool = False) -> Any:
    """The class that the checkpoint names, else the first kind of language model that the config has."""
    if scores:
        return transformers.AutoModelForSequenceClassification
    named = getattr(transformers, (config.architectures or [""])[0], None)
    if named is not None and not named.__name__.endswith("Model"):  # a bare backbone has no loss
        return named
    for auto_class, configs in _LANGUAGE_MODELS.items():
        if type(config) in getattr(transformers, configs):
            return getattr(transformers, auto_class)
    return transformers.AutoModelForCausalLM


def config_from(values: Mapping[str, Any]) -> Any:
    """Builds transformers' config from the contents of a config.json, without its quantisation."""
    return transformers.CONFIG_MAPPING[values["model_type"]].from_dict(
        {k: v for k, v in values.items() if k != "quantization_config"}
    )


def meta_model(
    config: Any, dtype: torch.dtype, attention: str, scores: bool = False, trust_remote_code: bool = False
) -> Any:
    """Builds a model on the meta device. With `scores` it has a classifier for a head, as a reward model does."""
    kind = model_class(config, scores)
    build = getattr(kind, "from_config", None) or kind._from_config
    options = {"trust_remote_code": trust_remote_code} if kind.__name__.startswith("Auto") else {}
    # SDPA is the default, and left unnamed it falls back to eager for a model that lacks it.
    implementation = {"sdpa": None, "flash": FLASH_STAND_IN, "flash3": FLASH_STAND_IN}.get(
        attention, attention
    )
    with torch.device("meta"):
        return build(config, dtype=dtype, attn_implementation=implementation, **options)
