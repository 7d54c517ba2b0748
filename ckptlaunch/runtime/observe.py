"""Read job keys off the real model and optimizer."""

from typing import Any

import torch
from torch import nn

from ckptlaunch.libraries.optimizers import SGD_WITH_MOMENTUM

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def quantisation(model: nn.Module) -> dict[str, Any]:
    settings = getattr(getattr(model, "config", None), "quantization_config", None)
    settings = settings if settings is None or isinstance(settings, dict) else settings.to_dict()
    if not settings:
        return {}
    method = getattr(settings.get("quant_method"), "value", settings.get("quant_method"))
    if method in ("gptq", "awq"):
        return {"quant": method}
    if settings.get("load_in_8bit"):
        return {"quant": "int8"}
    if settings.get("load_in_4bit"):
        return {
            "quant": settings["bnb_4bit_quant_type"],
            "double_quant": settings["bnb_4bit_use_double_quant"],
        }
    return {}


def adapters(model: nn.Module) -> dict[str, Any]:
    config = next(iter(getattr(model, "peft_config", {}).values()), None)
    if not hasattr(config, "lora_dropout"):
        return {}
    assert config is not None
    targets = config.target_modules or config.target_parameters or ()
    names = (
        (targets,)
        if isinstance(targets, str)
        else tuple(sorted({name.rpartition(".")[2] for name in targets}))
    )
    saved = tuple(name for name in config.modules_to_save or () if name not in ("score", "classifier"))
    return {
        "lora_rank": config.r,
        "lora_dropout": config.lora_dropout,
        "lora_targets": names,
        "lora_modules_to_save": saved,
    }


def model_keys(model: nn.Module) -> dict[str, Any]:
    """Call it before the model is wrapped, which may change its dtypes."""
    quant, lora = quantisation(model), adapters(model)
    keys = {"mode": "qlora" if quant else "lora" if lora else "full"} | quant | lora
    if not hasattr(model, "get_input_embeddings"):
        return keys
    transformer: Any = model
    stored = DTYPE_NAMES.get(transformer.get_input_embeddings().weight.dtype)
    loaded = DTYPE_NAMES.get(transformer.config.dtype, stored) if quant else stored
    if quant:
        keys["kbit_upcast"] = stored == "fp32" and loaded != "fp32"
    implementation = str(transformer.config._attn_implementation)
    keys["attention"] = (
        "flash" if "flash" in implementation else "eager" if implementation == "eager" else "sdpa"
    )
    return keys | ({"dtype": loaded} if loaded else {})


def optimizer_name(optimizer: torch.optim.Optimizer) -> str | None:
    """The nearest of the Trainer's names."""
    kind, settings = type(optimizer).__name__.lower(), optimizer.defaults
    if type(optimizer).__module__.startswith("bitsandbytes"):
        paged, bits = (
            getattr(optimizer, "is_paged", False),
            getattr(getattr(optimizer, "args", None), "optim_bits", 32),
        )
        return f"paged_adamw_{bits}bit" if paged else "adamw_bnb_8bit" if bits == 8 else "adamw_torch_fused"
    if kind in ("adam", "adamw"):
        return (
            "adamw_torch_fused"
            if settings.get("fused") or settings.get("foreach") is False
            else "adamw_torch"
        )
    if kind == "sgd":
        return SGD_WITH_MOMENTUM if settings.get("momentum") else "sgd"
    return kind if kind in ("adafactor", "adagrad", "rmsprop") else None


def local_parameters(model: nn.Module) -> int:
    """The elements that this rank holds, whichever way they are sharded."""
    total = 0
    for parameter in model.parameters():
        shard = getattr(parameter, "ds_tensor", getattr(parameter, "_local_tensor", parameter))
        total += shard.numel()
    return total


def strategy_name(accelerator: Any, model: nn.Module) -> str:
    """From the wrappers that are really around the model."""
    kinds = {base.__name__ for base in type(model).__mro__}
    if "DeepSpeedEngine" in kinds:
        return f"zero{accelerator.state.deepspeed_plugin.zero_stage}"
    if "FullyShardedDataParallel" in kinds:
        names = {"SHARD_GRAD_OP": "fsdp-grad-op", "HYBRID_SHARD": "fsdp-hybrid"}
        return names.get(accelerator.state.fsdp_plugin.sharding_strategy.name, "fsdp")
    if "FSDPModule" in kinds:
        if any(getattr(getattr(p, "device_mesh", None), "ndim", 1) > 1 for p in model.parameters()):
            return "fsdp-hybrid"
        return "fsdp" if accelerator.state.fsdp_plugin.reshard_after_forward else "fsdp-grad-op"
    return "ddp" if "DistributedDataParallel" in kinds else "single"
