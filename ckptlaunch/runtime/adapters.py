"""Add the adapters that were asked for, or set the job's values on the script's own."""

from typing import Any

import torch

from ckptlaunch.common import patching
from ckptlaunch.estimate.legacy import PEFT_DEFAULT_TARGETS
from ckptlaunch.job.schema import Job, parse_value, spelled
from ckptlaunch.runtime import observe
from ckptlaunch.runtime.rank import Rank


def settle_own_adapters(rank: Rank) -> None:
    @patching.around("peft:LoraConfig.__post_init__")
    def settle(post_init: Any, config: Any) -> None:
        for key, name in {
            "lora_rank": "r",
            "lora_alpha": "lora_alpha",
            "lora_dropout": "lora_dropout",
        }.items():
            if rank.asked_for(key):
                explicit = getattr(config, name) != type(config).__dataclass_fields__[name].default
                setattr(config, name, rank.settle(key, getattr(config, name), explicit))
        for key, name in {
            "lora_targets": "target_modules",
            "lora_modules_to_save": "modules_to_save",
        }.items():
            own = getattr(config, name)
            if rank.asked_for(key):
                clean = parse_value(key, own if isinstance(own, str) else sorted(own)) if own else ()
                setattr(config, name, _as_peft_takes(rank.settle(key, clean, explicit=bool(own))))
        post_init(config)


def add_adapters(rank: Rank, model: Any) -> Any:
    """Adds LoRA to a model that has none, but only if the mode was asked for: it changes what the script saves."""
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
    rank.added_adapters = True
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # the ranks must start alike, whatever seeds the script set
        # ZeRO-3 cannot gather fp32 adapters together with 16-bit weights.
        return get_peft_model(model, lora_config(job, model), autocast_adapter_dtype=job.strategy != "zero3")


def lora_config(job: Job, model: Any) -> Any:
    from peft import LoraConfig

    return LoraConfig(
        task_type=_peft_task(model),
        r=job.lora_rank,
        lora_alpha=job.lora_alpha,
        lora_dropout=job.lora_dropout,
        target_modules=_as_peft_takes(job.lora_targets),
        modules_to_save=_as_peft_takes(job.lora_modules_to_save),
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


def _as_peft_takes(names: tuple[str, ...]) -> str | list[str] | None:
    if names in ((), (PEFT_DEFAULT_TARGETS,)):
        return None
    is_pattern = len(names) == 1 and not names[0].replace(".", "_").isidentifier()
    return names[0] if is_pattern else list(names)
