"""What is trained. The planner never changes any of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ckptlaunch.job.choices import (
    CALIBRATED_QUANTS,
    Attention,
    Kernels,
    Loss,
    Mode,
    Precision,
    Quant,
    TrainerKind,
)
from ckptlaunch.job.tasks import Task
from ckptlaunch.libraries import versions
from ckptlaunch.libraries.trainer_table import liger_switches


@dataclass(frozen=True, kw_only=True)
class Training:
    """Each field is the job key of the same name."""

    model: str | None  # None for a script whose model nothing names, which is launched with no estimate
    revision: str
    trust_remote_code: bool
    teacher: str | None
    task: Task
    mode: Mode
    trainer: TrainerKind
    versions: Mapping[str, str] = field(hash=False)

    seq_len: int
    global_batch: int
    tokens: int | None  # to train on in all, if the time to train is wanted

    mixed_precision: Precision
    optimizer: str
    attention: Attention
    loss: Loss
    kernels: Kernels
    uses_accelerate: bool  # if not, the layout is the script's own, and is only described
    keep_logits: bool

    lora_rank: int
    lora_alpha: float
    lora_targets: tuple[str, ...]
    lora_dropout: float
    lora_modules_to_save: tuple[str, ...]

    quant: Quant | None  # None unless the mode is qlora
    double_quant: bool
    kbit_upcast: bool

    extra_memory: int
    extra_resident: int
    understood: tuple[str, ...]

    def has(self, feature: str) -> bool:
        """Whether the job's library versions have a feature from the table in `libraries.versions`."""
        return versions.has(feature, self.versions)

    @property
    def has_adapters(self) -> bool:
        return self.mode != "full"

    @property
    def is_quantised(self) -> bool:
        return self.mode == "qlora"

    @property
    def is_mixed(self) -> bool:
        return self.mixed_precision != "no"

    @property
    def is_own_loop(self) -> bool:
        """Whether the script is a hand-written loop, which takes no Trainer arguments."""
        return self.trainer == "custom"

    @property
    def uses_trl(self) -> bool:
        return self.trainer == "trl"

    @property
    def split_is_free(self) -> bool:
        """Whether the batch may be split into other passes than the script's own."""
        return self.task.split_is_free and not self.is_own_loop

    @cached_property
    def uses_liger(self) -> bool:
        """Whether the loss is liger-kernel's. That is what a fused loss means, unless TRL fuses it itself."""
        return self.loss == "fused" and not (self.uses_trl and self.has("trl_fused_head"))

    @property
    def liger_arguments(self) -> dict[str, Any]:
        """Those by which a Trainer applies Liger as this job has it. TRL decides about Liger's loss by itself."""
        if self.kernels != "liger" or self.is_own_loop:
            return {}
        return liger_switches(with_its_loss=self.loss == "fused" or self.uses_trl)

    @property
    def has_half_adapters(self) -> bool:
        """Whether the adapters are 16-bit. PEFT makes them fp32, and TRL casts them back over a quantised model."""
        casts_always = self.has("trl_casts_adapters") and not self.has("trl_casts_only_under_bf16")
        return self.is_quantised and self.uses_trl and (self.mixed_precision == "bf16" or casts_always)

    @property
    def upcasts_frozen_weights(self) -> bool:
        """Whether `prepare_model_for_kbit_training` makes every weight that is not quantised fp32."""
        return self.kbit_upcast and self.has_adapters and self.quant not in CALIBRATED_QUANTS
