"""What is trained. The planner never changes any of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ckptlaunch.job.choices import (
    CALIBRATED_QUANTS,
    Attention,
    Dtype,
    Kernels,
    Mode,
    Precision,
    Quant,
    Reference,
    TrainerKind,
    Vllm,
)
from ckptlaunch.job.tasks import Task
from ckptlaunch.libraries import versions


def takes_chunked_loss(trainer: TrainerKind, task: Task, in_use: Mapping[str, str]) -> bool:
    """Whether `run` can fuse the loss itself. TRL's trainers read the logits, unless they fuse it themselves."""
    return (
        trainer == "transformers" and task.is_next_token_loss and versions.has("chunked_loss_by_run", in_use)
    )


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
    dataset: str | None
    epochs: float

    reference: Reference
    completion_len: int | None  # None for a job that generates nothing, and likewise the next three
    num_generations: int | None
    generation_batch: int | None  # or None where it is the global batch. The Spec's property works it out
    iterations: int | None
    reward_models: tuple[str, ...]
    vllm: Vllm

    mixed_precision: Precision
    master_weights: bool | None  # as it was asked for. The Spec's property says what the job really has
    optimizer: str
    attention: Attention
    kernels: Kernels
    compile: bool
    uses_accelerate: bool  # if not, the layout is the script's own, and is only described
    keep_logits: bool

    lora_rank: int
    lora_alpha: float
    lora_targets: tuple[str, ...]
    lora_dropout: float
    lora_modules_to_save: tuple[str, ...]
    lora_dora: bool
    adapter_dtype: Dtype | None  # None: as PEFT and TRL leave them

    labels: int | None  # None: the task's usual number. Read it through `head_outputs`

    images: int
    image_pixels: int | None  # None: the most that the model's processor lets through
    train_vision: bool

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
    def generates(self) -> bool:
        return self.task.can_generate and self.completion_len is not None

    @property
    def prompt_len(self) -> int:
        return self.seq_len - (self.completion_len or 0)

    @property
    def least_micro_batch(self) -> int:
        return self.task.least_micro_batch if self.uses_trl else 1

    @property
    def colocates_vllm(self) -> bool:
        return self.generates and self.vllm == "colocate"

    @property
    def split_is_free(self) -> bool:
        """Whether the batch may be split into other passes than the script's own."""
        return (self.task.split_is_free or self.generates) and not self.is_own_loop

    @property
    def takes_chunked_loss(self) -> bool:
        return takes_chunked_loss(self.trainer, self.task, self.versions)

    @property
    def head_outputs(self) -> int:
        """The scores that a classifier or a reward model gives."""
        return self.labels or self.task.usual_labels

    @property
    def uses_flash_attention(self) -> bool:
        """Whether attention is one of FlashAttention's own kernels, as against SDPA's."""
        return self.attention in ("flash", "flash3")

    @property
    def has_half_adapters(self) -> bool:
        """Whether the adapters are 16-bit. PEFT makes them fp32, and TRL casts them back over a quantised model."""
        if self.adapter_dtype is not None:
            return self.has_adapters and self.adapter_dtype != "fp32"
        casts_always = self.has("trl_casts_adapters") and not self.has("trl_casts_only_under_bf16")
        return self.is_quantised and self.uses_trl and (self.mixed_precision == "bf16" or casts_always)

    @property
    def asks_for_half_weights(self) -> bool:
        """Whether the job says that what is trained is to have no fp32 copy."""
        if self.master_weights is not None:
            return not self.master_weights
        return self.has_half_adapters and self.adapter_dtype is not None

    @property
    def upcasts_frozen_weights(self) -> bool:
        """Whether `prepare_model_for_kbit_training` makes every weight that is not quantised fp32."""
        return self.kbit_upcast and self.has_adapters and self.quant not in CALIBRATED_QUANTS
