"""How a checkpoint's weights are stored, read from the `dtype` and `quantization_config` in its config."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from ckptlaunch.job.choices import BITSANDBYTES_QUANTS, CALIBRATED_QUANTS, Dtype
from ckptlaunch.libraries.trainer_table import SHORT_DTYPES
from ckptlaunch.models.config import LARGEST_SIZE, ModelConfig


class Quantization(NamedTuple):
    method: str  # a value of the job key `quant`, or a format that cannot be trained over, such as mxfp4
    bits: int = 4
    group: int = 128  # values that share one scale, under GPTQ and AWQ
    double: bool = False  # bitsandbytes quantises the 4-bit scales too
    storage: Dtype | None = None  # the float dtype that its 4-bit values are packed into; None for integers
    skipped: tuple[str, ...] = ()  # patterns for the layers that the checkpoint keeps in 16 bits

    def skips(self, path: str) -> bool:
        """Whether it leaves the layer of this path alone, by transformers' rule."""
        return any(path.endswith(key) or _starts_with(key, path) for key in self.skipped)

    @property
    def stays_packed(self) -> bool:
        """Whether adapters train over it as it is. Other formats are dequantised first."""
        return self.method in BITSANDBYTES_QUANTS or self.method in CALIBRATED_QUANTS


def _starts_with(key: str, path: str) -> bool:
    """`key` is a path, in which a star stands for anything. transformers takes it for a pattern."""
    return fnmatchcase(f"{path}.", f"{key.replace('.*', '*')}.*")


def stated_dtype(config: Mapping[str, Any]) -> Dtype | None:
    """The dtype of a checkpoint's float weights, or None if its config does not say."""
    return SHORT_DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")))


def read_quantization(config: Mapping[str, Any], name: str = "the model") -> Quantization | None:
    """The quantisation that a model's config states, or None.

    `config` is the whole of a config.json, or a loaded model's `config.to_dict()`. `name` is for errors.
    """
    settings = config.get("quantization_config")
    if not isinstance(settings, Mapping):
        return None
    method = settings.get("quant_method", "bitsandbytes")
    method = str(getattr(method, "value", method)).lower()  # a loaded model holds an enum
    options = ModelConfig(name, settings, defaults={})
    if method in CALIBRATED_QUANTS:
        return _calibrated(method, options)
    if method != "bitsandbytes":
        return Quantization(method=method)
    skipped = _names(settings.get("llm_int8_skip_modules"))
    if options.is_on("load_in_8bit"):
        return Quantization(method="int8", bits=8, skipped=skipped)
    return Quantization(
        method="nf4" if settings.get("bnb_4bit_quant_type") == "nf4" else "fp4",
        double=options.is_on("bnb_4bit_use_double_quant"),
        storage=SHORT_DTYPES.get(str(settings.get("bnb_4bit_quant_storage")).removeprefix("torch.")),
        skipped=skipped,
    )


def _names(listed: Any) -> tuple[str, ...]:
    return tuple(name for name in listed if isinstance(name, str)) if isinstance(listed, list) else ()


def _calibrated(method: str, settings: ModelConfig) -> Quantization:
    one_group_per_row = settings.get("group_size") == -1
    group = LARGEST_SIZE if one_group_per_row else settings.size("group_size", 128)
    return Quantization(method=method, bits=settings.size("bits", 4, largest=8), group=group)
