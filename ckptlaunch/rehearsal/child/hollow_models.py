"""Make `from_pretrained` build the real model around hollow weights, and read or download none."""

import copy
import re
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn
from transformers.generation.utils import GenerateDecoderOnlyOutput
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ckptlaunch.common import patching
from ckptlaunch.libraries.trainer_table import USE_KERNELS, readable_job_keys
from ckptlaunch.models.catalogue import CATALOGUE, catalogue_name
from ckptlaunch.models.config import with_its_real_head
from ckptlaunch.rehearsal.child.hollow_generation import fill_cache
from ckptlaunch.runtime import observe
from ckptlaunch.runtime.auto_classes import pass_dtype_on
from ckptlaunch.weightless.cuda_paths import FLASH_STAND_IN
from ckptlaunch.weightless.hollow import hollow

_MODEL = "transformers:PreTrainedModel"
_DOWNLOAD_OPTIONS = {
    "cache_dir",
    "force_download",
    "proxies",
    "token",
    "local_files_only",
    "revision",
    "subfolder",
    "trust_remote_code",
    "gguf_file",
    "_from_auto",
    "_from_pipeline",
    "_commit_hash",
}
_DEFAULT_NEW_TOKENS = 20  # transformers' own


class Loaded(NamedTuple):
    """A model that the script has loaded."""

    model: "weakref.ref[Any]"
    keys: dict[str, Any]  # the job keys that the call to `from_pretrained` stated
    dtype: torch.dtype
    stored_quantisation: dict[str, Any] | None


class Models:
    """Builds each model that the script loads, and keeps a list of them."""

    def __init__(self, say: Callable[[str], None], note: Callable[[str], None]) -> None:
        self.loaded: list[Loaded] = []
        self.generated_length = 0  # what generation returns at the least
        self.generated_rows = 0  # those to trace generation at, or 0 to leave it untraced
        self._say = say
        self._note = note
        self.generation_is_counted = False  # by the formula, as a trainer of TRL's does it
        # Of the model that is being loaded: its quantisation as job keys, and as its checkpoint states it.
        self._quantisation: dict[str, Any] = {}
        self._stored: dict[str, Any] | None = None

    def install(self) -> None:
        pass_dtype_on()
        # The Auto classes call this too.
        patching.around(f"{_MODEL}.from_pretrained")(self._from_pretrained)
        patching.around("transformers:PreTrainedConfig.get_config_dict")(_config_or_the_catalogue)
        _read_no_checkpoint()
        patching.around("transformers.modeling_utils:_get_dtype")(_dtype_without_a_checkpoint)
        patching.around("transformers.modeling_utils:get_hf_quantizer")(self._quantiser)
        patching.around(f"{_MODEL}._check_and_adjust_attn_implementation")(_attention_without_its_package)
        # It reads a file beside the weights.
        patching.replace("transformers:GenerationMixin.adjust_generation_fn", by=lambda *_, **__: None)
        patching.around("transformers:GenerationMixin.generate")(self._generate)

    def _from_pretrained(self, load: Any, cls: Any, *args: Any, **kwargs: Any) -> Any:
        name = str(args[0] if args else kwargs.pop("pretrained_model_name_or_path"))
        self._say(f"building {name} without its weights")
        # Hub kernels need a GPU, so the plain layers stand in for them.
        result = load(cls, name, *args[1:], **kwargs | {"device_map": None, USE_KERNELS: False})
        model = result[0] if isinstance(result, tuple) else result
        keys = {"model": name} | self._quantisation
        keys |= {key: kwargs[key] for key in ("revision", "trust_remote_code") if kwargs.get(key)}
        keys |= readable_job_keys({USE_KERNELS: kwargs.get(USE_KERNELS)})
        if kwargs.get("dtype", kwargs.get("torch_dtype")) not in (None, "auto"):
            keys["dtype"] = observe.DTYPE_NAMES.get(model.config.dtype)
        self.loaded.append(
            Loaded(
                model=weakref.ref(model),
                keys=keys,
                dtype=model.config.dtype,
                stored_quantisation=self._stored,
            )
        )
        return result

    def _quantiser(self, find: Any, config: Any, asked: Any, *args: Any, **kwargs: Any) -> Any:
        """Notes the quantisation. Only bitsandbytes' 4-bit layers run here, so they stand in for the other kinds."""
        self._stored = vars(config).pop("quantization_config", None)
        settings = self._stored or asked
        settings = settings.to_dict() if hasattr(settings, "to_dict") else settings
        self._quantisation = observe.quantisation_keys(settings)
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
        """Returns the longest answer, since which token comes next depends on the weights."""
        prompts = kwargs.get("input_ids", inputs)
        settings = vars(kwargs.get("generation_config") or model.generation_config) | kwargs
        prompts = prompts.repeat_interleave(settings.get("num_return_sequences") or 1, dim=0)
        added = max(
            settings.get("max_new_tokens") or _DEFAULT_NEW_TOKENS, self.generated_length - prompts.shape[1]
        )
        if self.generated_rows:
            fill_cache(model, kwargs | {"input_ids": prompts}, self.generated_rows, added)
        elif not self.generation_is_counted:
            self._note("Generation is not traced: its key-value cache is not counted.")
        sequences = torch.cat([prompts, prompts.max().expand(len(prompts), added)], dim=1)
        return GenerateDecoderOnlyOutput(sequences) if settings.get("return_dict_in_generate") else sequences


def _read_no_checkpoint() -> None:
    """Replaces the steps of `from_pretrained` that find the weights' files, read them and check what was read."""
    patching.replace(
        "transformers.modeling_utils:_get_resolved_checkpoint_files",
        by=lambda *_, **__: (["model.safetensors"], None),
    )
    report_class = patching.look_up("transformers.utils.loading_report:LoadStateDictInfo")

    def load(model: Any, state: Any, files: Any, config: Any, *_: Any, **__: Any) -> Any:
        _give_hollow_weights(model, config.dtype_plan)
        return _empty_report(report_class), None

    patching.replace(f"{_MODEL}._load_pretrained_model", by=load)
    patching.replace(f"{_MODEL}._finalize_model_loading", by=lambda model, config, report: report)


def _empty_report(report_class: Any) -> Any:
    """Says that no weight was missing, unexpected or of the wrong shape."""
    return report_class(**{name: set() for name in report_class.__dataclass_fields__})


def _config_or_the_catalogue(read: Any, cls: Any, name: Any, **kwargs: Any) -> Any:
    try:
        config, unused = read(cls, name, **kwargs)
        return with_its_real_head(config), unused
    except OSError:  # the model is gated, or the hub is out of reach
        if (entry := catalogue_name(str(name))) is None:
            raise
        own = {key: value for key, value in kwargs.items() if key not in _DOWNLOAD_OPTIONS}
        config = CATALOGUE[entry]
        classes = config.get("architectures") or [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config["model_type"]]]
        return copy.deepcopy(config) | {"architectures": classes}, own  # TRL picks the model's class by it


def _give_hollow_weights(model: Any, dtype_plan: dict[str, torch.dtype]) -> None:
    """Fills a model that is on the meta device. `dtype_plan` has patterns for the weights that keep a wider dtype."""
    for path, module in model.named_modules():
        for name, meta in module._parameters.items():
            if meta is None:
                continue
            kept = (dtype for pattern, dtype in dtype_plan.items() if re.search(pattern, f"{path}.{name}"))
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


def _dtype_without_a_checkpoint(find: Any, dtype: Any, files: Any, config: Any, *args: Any) -> Any:
    if dtype == "auto" and config.dtype is None:
        dtype = torch.float32  # transformers would open the checkpoint to see
    return find(dtype, files, config, *args)


def _attention_without_its_package(check: Any, model: Any, name: Any, *args: Any, **kwargs: Any) -> Any:
    """Puts the stand-in under the name of flash attention. The name stays, as TRL and the rank both read it."""
    if "flash" not in str(name):
        return check(model, name, *args, **kwargs)
    for interface in (transformers.AttentionInterface, transformers.AttentionMaskInterface):
        interface.register(name, interface()[FLASH_STAND_IN])
    return name
