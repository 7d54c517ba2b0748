"""Keep the trained weights in the dtype that the job asks for."""

from typing import Any

from torch import nn

from ckptlaunch.common import patching
from ckptlaunch.runtime import observe
from ckptlaunch.runtime.rank import Rank
from ckptlaunch.runtime.stand_ins import Disguised


def settle_adapter_dtype(rank: Rank, model: nn.Module) -> None:
    """Call it once PEFT and TRL have cast the adapters, and before any wrapper does."""
    training, layout = rank.spec.training, rank.spec.layout
    adapters = [
        weight for name, weight in model.named_parameters() if "lora_" in name and weight.requires_grad
    ]
    if not adapters or layout.strategy.uses_deepspeed:  # it casts them itself
        return
    real = observe.DTYPE_NAMES.get(adapters[0].dtype)
    if training.adapter_dtype and not rank.origins["adapter_dtype"].is_scripts_own:
        for weight in adapters:
            weight.data = weight.data.to(observe.DTYPES[training.adapter_dtype])
    elif layout.strategy.uses_fsdp and training.is_mixed:  # accelerate casts them
        return
    elif real and (real != "fp32") != training.has_half_adapters:
        rank.note("adapter_dtype", real)


def keep_half_shards() -> None:
    """accelerate makes fp32 copies of the trained weights as it shards them, unless it sees no mixed precision."""

    @patching.around("accelerate.accelerator:fsdp2_prepare_model")
    def shard(original: Any, accelerator: Any, model: nn.Module) -> Any:
        return original(Disguised(accelerator, mixed_precision="no"), model)
