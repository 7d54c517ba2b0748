"""Make `from_pretrained` build the real model around hollow weights, and read or download none."""

import re
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn
from transformers.generation.utils import GenerateDecoderOnlyOutput

from ckptlaunch.common import patching
from ckptlaunch.models.catalogue import CATALOGUE, catalogue_name
from ckptlaunch.rehearsal.child.hollow import hollow
from ckptlaunch.runtime import observe
from ckptlaunch.weightless.cuda_paths import FLASH_STAND_IN

_MODEL = "transformers:PreTrainedModel"
_DOWNLOAD_OPTIONS = (
    *("cache_dir", "force_download", "proxies", "token", "local_files_only", "revision", "subfolder"),
    *("trust_remote_code", "gguf_file", "_from_auto", "_from_pipeline", "_commit_hash"),
)


class Loaded(NamedTuple):
    model: "weakref.ref[Any]"
    keys: dict[str, Any]  # the job keys that the call to `from_pretrained` stated
    dtype: torch.dtype
    stored_quantisation: dict[str, Any] | None


class Models:
    def __init__(self, say: Callable[[str], None], note: Callable[[str], None]) -> None:
        self.loaded: list[Loaded] = []
        self.generated_length = 0  # what generation returns at the least
        self._say, self._note = say, note
        self._quantisation: dict[str, Any] = {}
        self._stored: dict[str, Any] | None = None

    def install(self) -> None:
        # The Auto classes call this too.
        patching.around(f"{_MODEL}.from_pretrained")(self._from_pretrained)
        patching.around("transformers:PreTrainedConfig.get_config_dict")(_config_or_the_catalogue)
        patching.replace(
            "transformers.modeling_utils:_get_resolved_checkpoint_files",
            by=lambda *_, **__: (["model.safetensors"], None),
        )
        patching.replace(f"{_MODEL}._load_pretrained_model", by=_load_nothing)
        patching.replace(f"{_MODEL}._finalize_model_loading", by=lambda model, config, report: report)
        patching.around("transformers.modeling_utils:_get_dtype")(_dtype_without_a_checkpoint)
        patching.around("transformers.modeling_utils:get_hf_quantizer")(self._quantiser)
        patching.around(f"{_MODEL}._check_and_adjust_attn_implementation")(_attention_without_its_package)
        # It reads a file beside the weights.
        patching.replace("transformers:GenerationMixin.adjust_generation_fn", by=lambda *_, **__: None)
        patching.around("transformers:GenerationMixin.generate")(self._generate)

    def _from_pretrained(self, load: Any, cls: Any, *args: Any, **kwargs: Any) -> Any:
        name = str(args[0] if args else kwargs.pop("pretrained_model_name_or_path"))
        self._say(f"building {name} without its weights")
        result = load(cls, name, *args[1:], **kwargs | {"device_map": None})
        model = result[0] if isinstance(result, tuple) else result
        keys = {"model": name} | self._quantisation
        keys |= {key: kwargs[key] for key in ("revision", "trust_remote_code") if kwargs.get(key)}
        if kwargs.get("dtype", kwargs.get("torch_dtype")) not in (None, "auto"):
            keys["dtype"] = observe.DTYPE_NAMES.get(model.config.dtype)
        self.loaded.append(Loaded(weakref.ref(model), keys, model.config.dtype, self._stored))
        return result

    def _quantiser(self, find: Any, config: Any, asked: Any, *args: Any, **kwargs: Any) -> Any:
        """Only bitsandbytes' 4-bit layers run here, so they stand in for the other kinds."""
        self._stored = vars(config).pop("quantization_config", None)
        settings = self._stored or asked
        settings = settings.to_dict() if hasattr(settings, "to_dict") else settings
        holder: Any = type("Holder", (), {"config": type("Config", (), {"quantization_config": settings})})
        self._quantisation = observe.quantisation(holder)
        if self._quantisation.get("quant") in ("nf4", "fp4"):
            asked = transformers.BitsAndBytesConfig.from_dict(dict(settings))
        elif self._quantisation:
            asked = transformers.BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
            )
        else:
            asked = None  # mxfp4 and fp8 checkpoints are dequantised to be trained
        return find(config, asked, *args, **kwargs)

    def _generate(self, _: Any, model: Any, inputs: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Which token comes next depends on the weights. The longest answer stands in."""
        self._note("Generation is not traced: its key-value cache is not counted.")
        prompts = kwargs.get("input_ids", inputs)
        settings = vars(kwargs.get("generation_config") or model.generation_config) | kwargs
        prompts = prompts.repeat_interleave(settings.get("num_return_sequences") or 1, dim=0)
        added = max(settings.get("max_new_tokens") or 20, self.generated_length - prompts.shape[1])
        sequences = torch.cat([prompts, prompts.max().expand(len(prompts), added)], dim=1)
        return GenerateDecoderOnlyOutput(sequences) if settings.get("return_dict_in_generate") else sequences


def _config_or_the_catalogue(read: Any, cls: Any, name: Any, **kwargs: Any) -> Any:
    try:
        return read(cls, name, **kwargs)
    except OSError:  # the model is gated, or the hub is out of reach
        if (entry := catalogue_name(str(name))) is None:
            raise
        own = {key: value for key, value in kwargs.items() if key not in _DOWNLOAD_OPTIONS}
        return dict(CATALOGUE[entry]), own


def _load_nothing(model: Any, state: Any, files: Any, config: Any, *_: Any, **__: Any) -> Any:
    for path, module in model.named_modules():
        for name, meta in module._parameters.items():
            if meta is None:
                continue
            kept = (kind for key, kind in config.dtype_plan.items() if re.search(key, f"{path}.{name}"))
            weight = hollow(meta.shape, next(kept, meta.dtype))
            if type(meta).__name__ == "Params4bit":
                weight = type(meta)(weight, requires_grad=False, **vars(meta)).to("cpu")  # which quantises it
            else:
                weight = nn.Parameter(weight, meta.requires_grad)
            module._parameters[name] = weight
        for name, meta in module._buffers.items():
            if meta is not None and meta.is_meta:
                module._buffers[name] = hollow(meta.shape, meta.dtype)
    model.tie_weights()
    report = patching.look_up("transformers.utils.loading_report:LoadStateDictInfo")
    return report(**{name: set() for name in report.__dataclass_fields__}), None


def _dtype_without_a_checkpoint(find: Any, dtype: Any, files: Any, config: Any, *args: Any) -> Any:
    return find(torch.float32 if dtype == "auto" and config.dtype is None else dtype, files, config, *args)


def _attention_without_its_package(check: Any, model: Any, name: Any, *args: Any, **kwargs: Any) -> Any:
    """The name stays, since TRL and the rank both read it."""
    if "flash" not in str(name):
        return check(model, name, *args, **kwargs)
    for interface in (transformers.AttentionInterface, transformers.AttentionMaskInterface):
        interface.register(name, interface()[FLASH_STAND_IN])
    return name
