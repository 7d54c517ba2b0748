"""Make `from_pretrained` load the way the plan counted, and add the adapters that were asked for.

Patches private names. Tested on transformers 5.27, peft 0.22 and accelerate 1.16.
"""

from typing import Any

import torch
import transformers
from accelerate import PartialState
from accelerate.utils import DeepSpeedPlugin, patch_environment
from transformers.integrations import sdpa_attention
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.models.auto.auto_factory import _BaseAutoModelClass

from ckptlaunch.estimate.recipe import PEFT_DEFAULT_TARGETS
from ckptlaunch.job.schema import Job, parse_value, spelled
from ckptlaunch.libraries.arguments import argument_value
from ckptlaunch.planning.request import same_value
from ckptlaunch.runtime import observe
from ckptlaunch.runtime.patching import around
from ckptlaunch.runtime.rank import Rank


class Loader:
    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self._loading = self._trained_model_loaded = False
        self._zero3_plugin: Any = None  # transformers keeps only a weak reference to its config

    def install(self) -> None:
        for owner in (_BaseAutoModelClass, transformers.PreTrainedModel):
            around(owner, "from_pretrained")(self._from_pretrained)
        if self.rank.job.mode != "full" and self.rank.script.mentions_peft:
            from peft import LoraConfig

            around(LoraConfig, "__post_init__")(self._lora_config)
        if self.rank.loads_on_host:
            from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer

            # transformers would put the whole quantised model on the card before it is sharded.
            Bnb4BitHfQuantizer.update_device_map = lambda *_: {"": "cpu"}
        group_queries_only_for_flash()

    def _from_pretrained(self, load: Any, cls: Any, *args: Any, **kwargs: Any) -> Any:
        if self._loading:  # an Auto class hands over to the model's own
            return load(cls, *args, **kwargs)
        job, name = self.rank.job, str(args[0] if args else kwargs.get("pretrained_model_name_or_path"))
        is_teacher = (
            job.teacher is not None
            and same_value("teacher", job.teacher, name)
            and not same_value("model", job.model, name)
        )
        trained = not self._trained_model_loaded and not is_teacher
        self._place(kwargs, trained)
        if trained:
            self._trained_model_loaded = True
            self._start_sharded_loading()
            self._set_precision(kwargs)
            self._set_quantisation(kwargs)
        self._loading = True
        try:
            # Only the trained model is broadcast from rank 0, so every rank must read any other.
            with patch_environment(**({} if trained else {"FSDP_CPU_RAM_EFFICIENT_LOADING": "false"})):
                model = load(cls, *args, **kwargs)
        finally:
            self._loading = False
        return add_adapters(self.rank, model) if trained and not self.rank.script.mentions_peft else model

    def _place(self, kwargs: dict[str, Any], trained: bool) -> None:
        """A rank uses its own GPU alone. "auto" would spread the model over every card that it sees."""
        strategy, given = self.rank.job.strategy, kwargs.get("device_map")
        if given is None or strategy == "single":
            return
        if strategy == "zero3" or (trained and strategy.startswith("fsdp")):
            kwargs["device_map"] = None
        elif given in ("auto", "balanced", "balanced_low_0", "sequential", "cuda"):
            kwargs["device_map"] = {"": PartialState().device}

    def _start_sharded_loading(self) -> None:
        """A script that loads before it builds its TrainingArguments would load a whole copy on every rank."""
        if self.rank.job.backend is not None:
            PartialState()
        if self.rank.job.strategy == "zero3" and not is_deepspeed_zero3_enabled():
            self._zero3_plugin = DeepSpeedPlugin()
            self._zero3_plugin.set_deepspeed_weakref()

    def _set_precision(self, kwargs: dict[str, Any]) -> None:
        rank, given = self.rank, kwargs.pop("torch_dtype", None)
        given = kwargs.get("dtype", given)
        if given not in (None, "auto"):
            own_dtype = parse_value("dtype", given)
            from_trl = (
                own_dtype == "fp32" and rank.script.trainer == "trl" and "float32" not in rank.script.names
            )
            kwargs["dtype"] = observe.DTYPES[rank.settle("dtype", own_dtype, explicit=not from_trl)]
        elif rank.estimated or rank.asked_for("dtype"):
            # Left to the checkpoint, the dtype is the plan's to choose: master weights may need fp32.
            kwargs["dtype"] = observe.DTYPES[rank.job.dtype]
        if rank.asked_for("attention"):
            own = kwargs.get("attn_implementation")
            kind = "flash" if "flash" in str(own) else own
            if own is None or rank.settle("attention", kind, explicit=True) != kind:
                kwargs["attn_implementation"] = argument_value("attention", rank.job.attention)
                if own is None and rank.job.attention == "sdpa":
                    del kwargs["attn_implementation"]  # the default, which falls back where a model lacks it

    def _set_quantisation(self, kwargs: dict[str, Any]) -> None:
        rank, job = self.rank, self.rank.job
        dtype, config = observe.DTYPES[job.dtype], kwargs.get("quantization_config")
        if (
            config is None
            and job.quant in ("nf4", "fp4", "int8")
            and (rank.asked_for("mode") or rank.asked_for("quant"))
        ):
            rank.say(f"loading the weights as {job.quant}, which the script does not do itself")
            config = kwargs["quantization_config"] = quantisation_config(job)
        if config is None or not getattr(config, "load_in_4bit", False):
            return
        if job.mode == "qlora":
            config.bnb_4bit_quant_type = rank.settle("quant", config.bnb_4bit_quant_type, explicit=True)
            config.bnb_4bit_use_double_quant = rank.settle(
                "double_quant", config.bnb_4bit_use_double_quant, explicit=True
            )
        if job.backend == "fsdp" or job.strategy == "zero3":
            config.bnb_4bit_quant_storage = dtype  # weights packed into integers are not sharded

    def _lora_config(self, post_init: Any, config: Any) -> None:
        for key, name in {
            "lora_rank": "r",
            "lora_alpha": "lora_alpha",
            "lora_dropout": "lora_dropout",
        }.items():
            if self.rank.asked_for(key):
                explicit = getattr(config, name) != type(config).__dataclass_fields__[name].default
                setattr(config, name, self.rank.settle(key, getattr(config, name), explicit))
        for key, name in {
            "lora_targets": "target_modules",
            "lora_modules_to_save": "modules_to_save",
        }.items():
            own = getattr(config, name)
            if self.rank.asked_for(key):
                clean = parse_value(key, own if isinstance(own, str) else sorted(own)) if own else ()
                setattr(config, name, _as_peft_takes(self.rank.settle(key, clean, explicit=bool(own))))
        post_init(config)


def add_adapters(rank: Rank, model: Any) -> Any:
    """Only when the mode was asked for: adapters change what the script saves."""
    job = rank.job
    if (
        job.mode == "full"
        or not (rank.asked_for("mode") or rank.asked_for("quant"))
        or observe.adapters(model)
    ):
        return model
    from peft import get_peft_model

    rank.say(
        f"adding LoRA of rank {job.lora_rank} on {spelled(job.lora_targets)}; "
        "the script will save an adapter, not a whole model"
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # the script has set no seed yet, and the ranks must start alike
        # ZeRO-3 cannot gather fp32 adapters together with 16-bit weights.
        return get_peft_model(model, lora_config(job, model), autocast_adapter_dtype=job.strategy != "zero3")


def lora_config(job: Job, model: Any) -> Any:
    from peft import LoraConfig

    kind = type(model).__name__
    task = (
        "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM" if model.can_generate() else None
    )
    task = (
        "SEQ_CLS"
        if "SequenceClassification" in kind
        else "TOKEN_CLS"
        if "TokenClassification" in kind
        else task
    )
    return LoraConfig(
        task_type=task,
        r=job.lora_rank,
        lora_alpha=job.lora_alpha,
        lora_dropout=job.lora_dropout,
        target_modules=_as_peft_takes(job.lora_targets),
        modules_to_save=_as_peft_takes(job.lora_modules_to_save),
    )


def quantisation_config(job: Job) -> Any:
    return transformers.BitsAndBytesConfig(
        load_in_8bit=job.quant == "int8",
        load_in_4bit=job.quant != "int8",
        bnb_4bit_quant_type="fp4" if job.quant == "fp4" else "nf4",
        bnb_4bit_use_double_quant=job.double_quant,
        bnb_4bit_compute_dtype=observe.DTYPES[job.dtype],
    )


def _as_peft_takes(names: tuple[str, ...]) -> str | list[str] | None:
    if names in ((), (PEFT_DEFAULT_TARGETS,)):
        return None
    is_pattern = len(names) == 1 and not names[0].replace(".", "_").isidentifier()
    return names[0] if is_pattern else list(names)


def group_queries_only_for_flash() -> None:
    """Of SDPA's fused kernels only flash takes grouped queries. Where it cannot run, the math kernel would."""

    @around(sdpa_attention, "use_gqa_in_sdpa")
    def only_for_flash(use_gqa: Any, mask: Any, key: torch.Tensor, *rest: Any) -> bool:
        if key.is_cuda:
            half = key.dtype != torch.float32 or torch.is_autocast_enabled()
            if not half or torch.cuda.get_device_capability(key.device) < (8, 0):
                return False
        return bool(use_gqa(mask, key, *rest))
