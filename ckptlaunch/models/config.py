"""Read a model's config.json, and check the numbers in it."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeGuard

from ckptlaunch.common.documents import read_text, refuse_known_mistakes
from ckptlaunch.common.errors import InputError, shown
from ckptlaunch.job.tasks import CLASSIFICATION, is_classifier_class

LARGEST_SIZE = 2**24
MAX_LAYERS = 4096


def read_model_config(path: Path) -> dict[str, Any]:
    """Reads a config.json as transformers does: as Python's JSON, which has `Infinity` and `NaN`."""
    text = read_text(path)
    try:
        values = json.loads(text, object_hook=_untagged)
    except json.JSONDecodeError as error:
        refuse_known_mistakes(text, str(path))
        raise InputError(f"{path}:{error.lineno}: not valid JSON: {error.msg}. Fix that line.") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path} nests too deeply or has too long a number. Is it the right file?") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} does not hold a JSON object. Name a transformers model's config.json.")
    return values


def _untagged(mapping: dict[str, Any]) -> Any:
    """Turns `{"__float__": "Infinity"}`, which is how transformers 5 saves such a number, back into it."""
    if len(mapping) == 1 and mapping.get("__float__") in ("Infinity", "-Infinity", "NaN"):
        return float(mapping["__float__"])
    return mapping


def with_its_real_head(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Unties a head that only a default ties. Mistral Small's checkpoints hold one of their own, which is loaded."""
    text = config.get("text_config")
    if (
        config.get("model_type") != "mistral3"
        or "tie_word_embeddings" in config
        or not isinstance(text, Mapping)
    ):
        return config
    return {**config, "tie_word_embeddings": text.get("tie_word_embeddings", False)}


def max_positions(config: Mapping[str, Any]) -> int | None:
    """The longest sequence that a config provides for, with the stretching of its rotary positions."""
    values = _of_text(config)
    stated = values.get("max_position_embeddings") or values.get("n_positions")
    if not _is_positive(stated):
        return None
    rope = _rotation(values)
    if _rotation_type(rope) in ("yarn", "dynamic"):
        factor = rope.get("factor")
        before = rope.get("original_max_position_embeddings", stated)
        if _is_positive(factor) and _is_positive(before):
            return int(max(stated, factor * before))
    return int(stated)


def stored_labels(config: Mapping[str, Any]) -> int | None:
    """The number of labels of a checkpoint that is a classifier."""
    classes = config.get("architectures")
    if not (isinstance(classes, list) and any(is_classifier_class(str(name)) for name in classes)):
        return None
    names = config.get("id2label")
    labels = len(names) if isinstance(names, Mapping) else config.get("num_labels")
    return int(labels) if _is_positive(labels) else CLASSIFICATION.usual_labels


def reads_whole_sequence(config: Mapping[str, Any]) -> bool:
    """Whether its rotation depends on a sequence's length, or its loss on how all the tokens were routed."""
    values = _of_text(config)
    return _rotation_type(_rotation(values)) in ("dynamic", "longrope") or bool(
        values.get("output_router_logits")
    )


def _of_text(config: Mapping[str, Any]) -> Mapping[str, Any]:
    text = config.get("text_config")
    return text if isinstance(text, Mapping) else config


def _rotation(values: Mapping[str, Any]) -> Mapping[str, Any]:
    rope = values.get("rope_parameters") or values.get("rope_scaling")
    return rope if isinstance(rope, Mapping) else {}


def _rotation_type(rope: Mapping[str, Any]) -> Any:
    return rope.get("rope_type", rope.get("type"))


def processor_pixels(folder: str | Path | None) -> int | None:
    """The most pixels that a model's processor leaves an image, if the model's folder has settings that say."""
    for name in ("processor_config.json", "preprocessor_config.json"):
        if not isinstance(folder, Path) or not (folder / name).is_file():
            continue
        whole = read_model_config(folder / name)
        settings = whole.get("image_processor", whole)
        if not isinstance(settings, dict):
            continue
        size = settings.get("size")
        # Qwen's processors, the ones that merge patches, count pixels under this name. Others mean a side.
        longest = size.get("longest_edge") if isinstance(size, dict) and "merge_size" in settings else None
        if _is_positive(pixels := settings.get("max_pixels") or longest):
            return int(pixels)
    return None


def _is_positive(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and 0 < value < math.inf


class ModelConfig:
    """A config's values over its family's defaults. A size that makes no sense is an InputError."""

    def __init__(self, name: str, values: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self.name = name
        self.values = {**defaults, **values}

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    def size(self, key: str, default: int | None = None, largest: int = LARGEST_SIZE) -> int:
        value = self._unquoted(key)
        if value is None and default is not None:
            return default
        if isinstance(value, int | float) and not isinstance(value, bool):
            is_in_range = 1 <= value <= largest
            if is_in_range and value == int(value):
                return int(value)
        raise InputError(
            f"model: {key} in the config of {self.name} should be a whole number from 1 to {largest:,}, "
            f"not {shown(value)}. Fix the config.json."
        )

    def optional_size(self, key: str) -> int:
        """A size, or 0 where the config has none."""
        return self.size(key) if self.is_on(key) else 0

    def layers(self, key: str = "num_hidden_layers") -> int:
        return self.size(key, largest=MAX_LAYERS)

    def is_on(self, *spellings: str) -> bool:
        """Whether any of these keys has a true value."""
        values = {key: self._unquoted(key) for key in spellings}
        for key, value in values.items():
            if isinstance(value, str):  # transformers 5 refuses it, and 4 took even "false" for true
                raise InputError(
                    f"model: {key} in the config of {self.name} is the text {shown(value)}. "
                    "Write true, false, null or a number, without quotes."
                )
        return any(values.values())

    def _unquoted(self, key: str) -> Any:
        value = self.values.get(key)
        return int(value) if isinstance(value, str) and value.isdecimal() and len(value) < 10 else value

    def rotary_share(self, default: float) -> float:
        """The share of each head that is rotated."""
        rope = self.values.get("rope_parameters")
        settings = {**self.values, **(rope if isinstance(rope, dict) else {})}
        share = settings.get("partial_rotary_factor", settings.get("rotary_pct"))
        return share if isinstance(share, int | float) and 0 < share <= 1 else default

    @property
    def activation(self) -> str:
        named = self.get("hidden_activation") or self.get("hidden_act") or self.get("activation_function")
        return str(named or "silu")

    @property
    def has_attention_dropout(self) -> bool:
        return self.is_on("attention_dropout", "attn_pdrop")

    @property
    def has_residual_dropout(self) -> bool:
        return self.is_on("resid_pdrop", "hidden_dropout", "dropout")
