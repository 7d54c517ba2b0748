"""Make `from_pretrained` load the way the plan counted."""

from datetime import timedelta
from typing import Any

import transformers
from accelerate import PartialState
from accelerate.utils import DeepSpeedPlugin, patch_environment
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

from ckptlaunch.common import patching
from ckptlaunch.job.choices import BITSANDBYTES_QUANTS
from ckptlaunch.job.schema import parse_value
from ckptlaunch.job.values import same_value
from ckptlaunch.libraries.trainer_table import as_arguments, attention_named, quant_switches
from ckptlaunch.runtime import lean_loading, observe, plain_loading, towers
from ckptlaunch.runtime.adapters import add_adapters, settle_own_adapters
from ckptlaunch.runtime.layer_kernels import set_kernels
from ckptlaunch.runtime.rank import Rank
from ckptlaunch.runtime.sdpa import group_queries_only_for_flash
from ckptlaunch.spec import Spec

_TRAINER_TIMEOUT_SECONDS = 1800
_DEFAULT_LABELS = 2
_NOT_THIS_RANKS_GPU = (
    "auto",
    "balanced",
    "balanced_low_0",
    "sequential",
    "cuda",
    0,
    "cuda:0",
    {"": 0},
    {"": "cuda:0"},
)


class Loader:
    """Adjusts each call of `from_pretrained`. The first model that is no teacher is taken to be the trained one."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self._loading = False
        self._trained_model_loaded = False
        self._zero3_plugin: Any = None  # transformers keeps only a weak reference to its config

    def install(self) -> None:
        # The Auto classes call this too.
        patching.around("transformers:PreTrainedModel.from_pretrained")(self._from_pretrained)
        if self.rank.spec.training.has_adapters and self.rank.script.mentions_peft:
            settle_own_adapters(self.rank)
        if self.rank.loads_on_host and self.rank.spec.training.uses_accelerate:
            lean_loading.keep_quantised_weights_on_host()
        group_queries_only_for_flash()
        plain_loading.install(self.rank)

    def _from_pretrained(self, load: Any, cls: Any, *args: Any, **kwargs: Any) -> Any:
        if self._loading:  # a composite model is loading one of its parts
            return load(cls, *args, **kwargs)
        training = self.rank.spec.training
        name = str(args[0] if args else kwargs.get("pretrained_model_name_or_path"))
        is_teacher = same_value("teacher", training.teacher, name) and not same_value(
            "model", training.model, name
        )
        is_reward_model = training.generates and observe.is_classifier(cls)
        trained = not self._trained_model_loaded and not (is_teacher or is_reward_model)
        if training.uses_accelerate:
            self._place(kwargs, trained)
        if trained:
            self._trained_model_loaded = True
            self._start_sharded_loading()
            self._set_dtype(kwargs)
            self._set_attention(kwargs)
            self._set_quantisation(kwargs)
            if observe.is_classifier(cls):
                self._set_labels(kwargs)
        set_kernels(self.rank, kwargs, trained=trained)
        if training.uses_accelerate:
            self._choose_own_gpu(kwargs)
        # Only the trained model is broadcast from rank 0, so every rank must read any other.
        variables = {} if trained else {"FSDP_CPU_RAM_EFFICIENT_LOADING": "false"}
        self._loading = True
        try:
            with patch_environment(**variables), lean_loading.sharing_weights(self.rank):
                model = load(cls, *args, **kwargs)
        finally:
            self._loading = False
        if trained and towers.must_freeze(self.rank):
            towers.freeze_towers(model)
        if trained and not self.rank.script.mentions_peft:
            return add_adapters(self.rank, model)
        return model

    def _place(self, kwargs: dict[str, Any], trained: bool) -> None:
        """Keeps a model to this rank's own GPU. "auto" would spread it over every card that the rank sees."""
        strategy = self.rank.spec.layout.strategy
        given = kwargs.get("device_map")
        if given is None or strategy.one_process:
            return
        if strategy.partitions_on_load or (trained and strategy.uses_fsdp):
            kwargs["device_map"] = None
        elif given in _NOT_THIS_RANKS_GPU:
            kwargs["device_map"] = {"": self._process_state().device}

    def _choose_own_gpu(self, kwargs: dict[str, Any]) -> None:
        """A quantised model loads onto the current GPU, which is every rank's first until accelerate is set up."""
        spec = self.rank.spec
        in_checkpoint = getattr(kwargs.get("config"), "quantization_config", None)
        is_quantised = spec.training.is_quantised or kwargs.get("quantization_config") or in_checkpoint
        if is_quantised and not spec.layout.strategy.one_process:
            self._process_state()

    def _process_state(self) -> Any:
        """Returns accelerate's state. The first call makes the process group, so it carries the Trainer's timeout."""
        seconds = float(self.rank.script.settings.get("ddp_timeout", _TRAINER_TIMEOUT_SECONDS))
        return PartialState(timeout=timedelta(seconds=seconds))

    def _start_sharded_loading(self) -> None:
        """Sets up sharding now, for a script that loads before it builds its TrainingArguments.

        Otherwise every rank would load a whole copy.
        """
        if not self.rank.spec.training.uses_accelerate:
            return
        if self.rank.spec.layout.strategy.is_sharded:
            self._process_state()
        if self.rank.spec.layout.strategy.partitions_on_load and not is_deepspeed_zero3_enabled():
            self._zero3_plugin = DeepSpeedPlugin()
            self._zero3_plugin.set_deepspeed_weakref()

    def _set_dtype(self, kwargs: dict[str, Any]) -> None:
        rank = self.rank
        is_the_users = rank.asked_for("dtype") and not rank.origins["dtype"].is_ours
        if not (rank.spec.training.uses_accelerate or is_the_users):
            return
        under_old_name = kwargs.pop("torch_dtype", None)
        given = kwargs.get("dtype", under_old_name)
        if given not in (None, "auto"):
            own_dtype = parse_value("dtype", given)
            is_trls_default = (
                own_dtype == "fp32" and rank.script.trainer == "trl" and "float32" not in rank.script.names
            )
            kwargs["dtype"] = observe.DTYPES[rank.settle("dtype", own_dtype, explicit=not is_trls_default)]
        elif rank.estimated or rank.asked_for("dtype"):
            # Left to the checkpoint, the dtype is the plan's to choose: master weights may need fp32.
            kwargs["dtype"] = observe.DTYPES[rank.spec.layout.dtype]

    def _set_attention(self, kwargs: dict[str, Any]) -> None:
        rank = self.rank
        if not rank.asked_for("attention"):
            return
        # An Auto class has moved the script's choice into the config.
        in_config = getattr(kwargs.get("config"), "_attn_implementation", None)
        own = kwargs.get("attn_implementation") or in_config
        kind = own and attention_named(str(own))
        if own is None and rank.spec.training.attention == "sdpa":
            kwargs.pop("attn_implementation", None)  # the default, which falls back where a model lacks it
        elif own is None or rank.settle("attention", kind, explicit=True) != kind:
            kwargs |= as_arguments(attention=rank.spec.training.attention)

    def _set_labels(self, kwargs: dict[str, Any]) -> None:
        if not (self.rank.asked_for("labels") and self.rank.spec.training.labels):
            return
        config = kwargs.get("config")  # an Auto class has moved the script's number into it
        own = kwargs.get("num_labels") or getattr(config, "num_labels", _DEFAULT_LABELS)
        labels = self.rank.settle("labels", own, explicit=own != _DEFAULT_LABELS)
        if hasattr(config, "num_labels") and "num_labels" not in kwargs:
            kwargs["config"].num_labels = labels
        else:
            kwargs["num_labels"] = labels

    def _set_quantisation(self, kwargs: dict[str, Any]) -> None:
        rank = self.rank
        training = rank.spec.training
        config = kwargs.get("quantization_config")
        if config is None and training.quant in BITSANDBYTES_QUANTS and rank.asked_for("mode", "quant"):
            rank.say(f"loading the weights as {training.quant}, which the script does not do itself")
            config = kwargs["quantization_config"] = quantisation_config(rank.spec)
        if config is None or not getattr(config, "load_in_4bit", False):
            return
        if training.is_quantised:
            config.bnb_4bit_quant_type = rank.settle("quant", config.bnb_4bit_quant_type, explicit=True)
            config.bnb_4bit_use_double_quant = rank.settle(
                "double_quant", config.bnb_4bit_use_double_quant, explicit=True
            )
        strategy = rank.spec.layout.strategy
        would_be_cast = strategy.is_sharded and config.bnb_4bit_quant_storage.is_floating_point
        if training.uses_accelerate and (strategy.shards_weights or would_be_cast):
            config.bnb_4bit_quant_storage = observe.DTYPES[rank.spec.quant_storage]


def quantisation_config(spec: Spec) -> Any:
    training = spec.training
    return transformers.BitsAndBytesConfig(
        **quant_switches(training.quant),
        bnb_4bit_quant_type="fp4" if training.quant == "fp4" else "nf4",
        bnb_4bit_use_double_quant=training.double_quant,
        bnb_4bit_compute_dtype=observe.DTYPES[spec.layout.dtype],
    )
