"""Read job keys off the real model and optimizer."""

from collections import Counter
from typing import Any, cast, get_args

import torch
from torch import nn

from ckptlaunch.job.choices import FOUR_BIT_QUANTS, Attention, Kernels
from ckptlaunch.job.strategies import (
    Strategy,
    fsdp1_strategy,
    fsdp2_strategy,
    unsharded_strategy,
    zero_strategy,
)
from ckptlaunch.libraries.optimizers import SGD_WITH_MOMENTUM
from ckptlaunch.libraries.trainer_table import attention_named
from ckptlaunch.models.quantization import read_quantization

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def quantisation_keys(settings: Any) -> dict[str, Any]:
    """The job keys of a `quantization_config`, which may be an object, a mapping or None."""
    as_mapping = settings.to_dict() if hasattr(settings, "to_dict") else settings
    found = read_quantization({"quantization_config": as_mapping}) if as_mapping else None
    if found is None or not found.stays_packed:
        return {}
    if found.method in FOUR_BIT_QUANTS:
        return {"quant": found.method, "double_quant": found.double}
    return {"quant": found.method}


def adapter_keys(model: nn.Module) -> dict[str, Any]:
    config: Any = next(iter(getattr(model, "peft_config", {}).values()), None)
    if not hasattr(config, "lora_dropout"):
        return {}
    targets = config.target_modules or config.target_parameters or ()
    is_pattern = isinstance(targets, str)
    names = [targets] if is_pattern else sorted({name.rpartition(".")[2] for name in targets})
    saved = [name for name in config.modules_to_save or () if name not in ("score", "classifier")]
    return {
        "lora_rank": config.r,
        "lora_dropout": config.lora_dropout,
        "lora_dora": bool(getattr(config, "use_dora", False)),
        "lora_targets": tuple(names),
        "lora_modules_to_save": tuple(saved),
    }


def model_keys(model: nn.Module) -> dict[str, Any]:
    """The job keys that a model shows. Call it before the model is wrapped, which may change its dtypes."""
    quantisation = quantisation_keys(getattr(getattr(model, "config", None), "quantization_config", None))
    adapters = adapter_keys(model)
    keys = {"mode": "lora" if adapters else "full"} | adapters
    if quantisation:
        keys |= {"mode": "qlora"} | quantisation
    if not hasattr(model, "get_input_embeddings"):
        return keys
    transformer: Any = model
    dtype = DTYPE_NAMES.get(transformer.get_input_embeddings().weight.dtype)
    if keys["mode"] != "full":
        # prepare_model_for_kbit_training makes the frozen weights fp32, and leaves the config as it was.
        loaded_as = DTYPE_NAMES.get(transformer.config.dtype, dtype)
        keys["kbit_upcast"] = dtype == "fp32" and loaded_as != "fp32"
        if quantisation or keys["kbit_upcast"]:
            dtype = loaded_as
    if dtype:
        keys["dtype"] = dtype
    if is_classifier(type(base_model(model))):
        keys["labels"] = transformer.config.num_labels
    keys["attention"] = attention_kind(transformer.config._attn_implementation)
    return keys


def base_model(model: Any) -> Any:
    """The model without its adapters' wrapper."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_classifier(kind: type) -> bool:
    return any(
        each.__name__.endswith(("SequenceClassification", "TokenClassification")) for each in kind.__mro__
    )


def trained_dtype(model: nn.Module) -> str | None:
    """That of most of the trained weights, as the model holds them."""
    sizes: Counter[torch.dtype] = Counter()
    for weight in model.parameters():
        if weight.requires_grad:
            sizes[weight.dtype] += getattr(weight, "ds_numel", weight.numel())
    return DTYPE_NAMES.get(max(sizes, key=sizes.__getitem__)) if sizes else None


def attention_kind(implementation: object) -> str:
    """The job's name for one of transformers' attention implementations."""
    kind = attention_named(str(implementation))
    return kind if kind in get_args(Attention) else "sdpa"


def kernels_in_use(model: nn.Module) -> Kernels:
    """Whose code the model's layers run. Hub kernels are chosen anew as it changes between training and evaluation."""
    modules = list(model.modules())
    if any(str(getattr(module.forward, "__module__", "")).startswith("liger_kernel.") for module in modules):
        return "liger"
    functions = [function for module in modules for function in getattr(module, "_kernel_funcs", {}).values()]
    deciding = replaceable_norms(model) or (*modules, *functions)  # a plan counts on the norms' kernel
    return "hub" if any(map(_runs_a_hub_kernel, deciding)) else "none"


def replaceable_norms(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if getattr(module, "kernel_layer_name", None) == "RMSNorm"]


def _runs_a_hub_kernel(module: nn.Module) -> bool:
    own = type(module).forward
    return hasattr(module, "kernel_layer_name") and getattr(module.forward, "__func__", own) is not own


def optimizer_name(optimizer: torch.optim.Optimizer) -> str | None:
    """The nearest of the Trainer's names."""
    kind = type(optimizer).__name__.lower()
    settings = optimizer.defaults
    if type(optimizer).__module__.startswith("bitsandbytes"):
        if "adam" not in kind:
            return None
        bits = getattr(getattr(optimizer, "args", None), "optim_bits", 32)
        if getattr(optimizer, "is_paged", False):
            return f"paged_adamw_{bits}bit"
        return "adamw_bnb_8bit" if bits == 8 else "adamw_torch_fused"
    if kind in ("adam", "adamw"):
        has_no_temporaries = settings.get("fused") or settings.get("foreach") is False
        return "adamw_torch_fused" if has_no_temporaries else "adamw_torch"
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


def strategy_in_force(accelerator: Any, model: nn.Module) -> Strategy:
    """Reads the strategy off the wrappers that are really around the model."""
    model = getattr(model, "_orig_mod", model) if type(model).__name__ == "OptimizedModule" else model
    wrappers = {base.__name__ for base in type(model).__mro__}
    state = accelerator.state
    if "DeepSpeedEngine" in wrappers:
        return zero_strategy(state.deepspeed_plugin.zero_stage) or unsharded_strategy(one_process=False)
    if "FullyShardedDataParallel" in wrappers:
        return fsdp1_strategy(state.fsdp_plugin.sharding_strategy.name)
    if "FSDPModule" in wrappers:
        meshes = (getattr(parameter, "device_mesh", None) for parameter in model.parameters())
        return fsdp2_strategy(
            reshards_after_forward=bool(state.fsdp_plugin.reshard_after_forward),
            has_replicas=any(mesh is not None and mesh.ndim > 1 for mesh in meshes),
        )
    return unsharded_strategy(one_process="DistributedDataParallel" not in wrappers)


def context_ranks(accelerator: Any) -> int:
    """How many ranks share each sequence."""
    return int(getattr(accelerator.parallelism_config, "cp_size", 1))


def own_strategy(model: nn.Module) -> Strategy:
    """Reads the strategy of a script that has put its own wrappers around a model, or around parts of it."""
    for module in model.modules():
        wrapper: Any = module
        kinds = {base.__name__ for base in type(module).__mro__}
        if "DeepSpeedEngine" in kinds:
            return zero_strategy(wrapper.zero_optimization_stage()) or unsharded_strategy(one_process=False)
        if "FullyShardedDataParallel" in kinds:
            return fsdp1_strategy(wrapper.sharding_strategy.name)
    groups = [
        group
        for module in model.modules()
        if hasattr(type(module), "_get_fsdp_state")
        if (group := cast(Any, module)._get_fsdp_state()._fsdp_param_group)
    ]
    if groups:
        return fsdp2_strategy(
            reshards_after_forward=any(group.post_forward_mesh_info is not None for group in groups),
            has_replicas=any(group.mesh_info.mesh.ndim > 1 for group in groups),
        )
    return unsharded_strategy(one_process=not torch.distributed.is_initialized())


def autocast_precision() -> str:
    """The mixed precision that the running code is under."""
    for device in ("cuda", "cpu"):
        if torch.is_autocast_enabled(device):
            return DTYPE_NAMES[torch.get_autocast_dtype(device)]
    return "no"


def checkpoints_by_itself(model: nn.Module) -> bool:
    """Whether a script has switched on transformers' checkpointing, or put torch's wrapper around a block."""
    return any(
        vars(module).get("gradient_checkpointing") or type(module).__name__ == "CheckpointWrapper"
        for module in model.modules()
    )
