"""Load as plain weights the checkpoints whose format cannot be trained over."""

from collections.abc import Mapping
from typing import Any

from ckptlaunch.common import patching
from ckptlaunch.libraries.dequantising import DEQUANTISED_ON_LOAD
from ckptlaunch.runtime.rank import BAD_INPUT, Rank


def install(rank: Rank) -> None:
    @patching.around("transformers.modeling_utils:get_hf_quantizer")
    def choose(original: Any, config: Any, from_script: Any, *args: Any, **kwargs: Any) -> Any:
        decoder = config.get_text_config(decoder=True)
        stored = getattr(config, "quantization_config", None) or getattr(decoder, "quantization_config", None)
        method = _method(stored)
        if method not in DEQUANTISED_ON_LOAD:
            return original(config, from_script, *args, **kwargs)
        if from_script is not None and _method(from_script) != method:
            rank.stop(
                f"the checkpoint is stored as {method}, and cannot be quantised again as it loads. Use mode lora "
                "without the script's quantization_config, or name a 16-bit checkpoint of the model.",
                BAD_INPUT,
            )
        rank.say(f"dequantising the {method} checkpoint, as training needs plain weights")
        # transformers would save this copy with the new weights.
        vars(decoder).pop("quantization_config", None)
        config.quantization_config = _as_mapping(stored) | DEQUANTISED_ON_LOAD[method]
        return original(config, None, *args, **kwargs)


def _as_mapping(settings: Any) -> dict[str, Any]:
    return dict(settings) if isinstance(settings, Mapping) else settings.to_dict()


def _method(settings: Any) -> str | None:
    method = _as_mapping(settings).get("quant_method") if settings else None
    return getattr(method, "value", method)
