"""Add the adapters that were asked for, or set the job's values on the script's own."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ckptlaunch.common import patching
from ckptlaunch.job.choices import PEFT_DEFAULT_TARGETS
from ckptlaunch.job.schema import parse_value, spelled
from ckptlaunch.runtime import observe, towers
from ckptlaunch.runtime.rank import Rank
from ckptlaunch.spec.training import Training

# LoraConfig's fields, by job key.
_VALUES = {
    "lora_rank": "r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "lora_dora": "use_dora",
}
_NAME_LISTS = {"lora_targets": "target_modules", "lora_modules_to_save": "modules_to_save"}


def settle_own_adapters(rank: Rank) -> None:
    """Sets the values that were asked for on each LoraConfig that the script builds."""

    @patching.around("peft:LoraConfig.__post_init__")
    def settle(post_init: Any, config: Any) -> None:
        fields = vars(config)
        for key, name in _VALUES.items():
            if rank.asked_for(key):
                default = type(config).__dataclass_fields__[name].default
                fields[name] = rank.settle(key, fields[name], explicit=fields[name] != default)
        for key, name in _NAME_LISTS.items():
            if rank.asked_for(key):
                own = _as_job_holds(key, fields[name])
                fields[name] = _as_peft_takes(rank.settle(key, own, explicit=bool(own)))
        if towers.must_freeze(rank):
            config.exclude_modules = towers.excluding_towers(config.exclude_modules)
        post_init(config)


def add_adapters(rank: Rank, model: Any) -> Any:
    """Adds the job's adapters to a model that has none, if they were asked for: they change what it saves."""
    training = rank.spec.training
    if not training.has_adapters or not rank.asked_for("mode", "quant") or observe.adapter_keys(model):
        return model
    from peft import get_peft_model

    rank.say(
        f"adding LoRA of rank {training.lora_rank} on {spelled(training.lora_targets)}; "
        "the script will save an adapter, not a whole model"
    )
    rank.added_adapters = True
    config = lora_config_for(training, model)
    if towers.find_towers(model) and not training.train_vision:
        config.exclude_modules = towers.excluding_towers(None)
    # ZeRO-3 cannot gather fp32 adapters together with 16-bit weights.
    in_fp32 = not rank.spec.layout.strategy.partitions_on_load
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # the ranks must start alike, whatever seeds the script set
        adapted = get_peft_model(model, config, autocast_adapter_dtype=in_fp32)
    _give_way_to_own_adapters(rank, adapted)
    return adapted


def _give_way_to_own_adapters(rank: Rank, adapted: Any) -> None:
    """A module that the script imports may add adapters of its own, which must not go on top of these."""
    ours: Callable[[], Any] = weakref.ref(adapted)

    @patching.around("peft:PeftModel.__init__")
    def adapt(init: Any, wrapper: Any, model: Any, peft_config: Any, *args: Any, **kwargs: Any) -> None:
        if model is ours():
            rank.say("the script adds adapters itself, so they take the place of those that were added")
            rank.added_adapters = False
            model = model.unload()
            peft_config.base_model_name_or_path = peft_config.base_model_name_or_path or model.name_or_path
        init(wrapper, model, peft_config, *args, **kwargs)


def lora_config_for(training: Training, model: Any) -> Any:
    from peft import LoraConfig

    return LoraConfig(
        task_type=_peft_task(model),
        r=training.lora_rank,
        lora_alpha=training.lora_alpha,
        lora_dropout=training.lora_dropout,
        use_dora=training.lora_dora,
        target_modules=_as_peft_takes(training.lora_targets),
        modules_to_save=_as_peft_takes(training.lora_modules_to_save),
    )


def _peft_task(model: Any) -> str | None:
    """PEFT's name for what the model does."""
    class_name = type(model).__name__
    if "SequenceClassification" in class_name:
        return "SEQ_CLS"
    if "TokenClassification" in class_name:
        return "TOKEN_CLS"
    if model.config.is_encoder_decoder:
        return "SEQ_2_SEQ_LM"
    return "CAUSAL_LM" if model.can_generate() else None


def _as_job_holds(key: str, names: str | Iterable[str] | None) -> Any:
    if not names:
        return ()
    return parse_value(key, names if isinstance(names, str) else sorted(names))


def _as_peft_takes(names: tuple[str, ...]) -> str | list[str] | None:
    if names in ((), PEFT_DEFAULT_TARGETS):
        return None
    is_pattern = len(names) == 1 and not names[0].replace(".", "_").isidentifier()
    return names[0] if is_pattern else list(names)
