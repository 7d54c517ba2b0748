"""One pass of one rank: its batch, and which of the libraries' code runs on it."""

from typing import Literal, NamedTuple

from ckptlaunch.estimate.recipe import Recipe, recipe_for
from ckptlaunch.job.choices import Attention
from ckptlaunch.job.tasks import Objective
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.spec import Spec, Training

# The code that turns hidden states into a loss. Each keeps different copies of the logits.
LossCode = Literal[
    "cross_entropy",  # transformers' own, on an fp32 copy of the logits
    "tiled",  # TRL's fused loss
    "liger",
    "score",  # a reward model's
    "divergence",  # from a teacher's logits
    "none",  # the logits are the result, as a teacher's are
    # transformers 4 shifted the logits, where its successor shifts the labels.
    "shifted",
    "shifted_after_upcast",
    "shifted_without_upcast",
]


class Workload(NamedTuple):
    recipe: Recipe
    batch: int  # sequences, so twice the samples where they come in pairs
    length: int
    padded: bool
    attention: Attention
    has_flash_kernel: bool
    loss: LossCode
    keep_logits: bool
    fused_norms: bool  # the hub's kernel runs in place of each Llama-style RMSNorm
    reentrant: bool
    linears_save_inputs: bool  # ZeRO-3's own linear function does, even for a frozen weight
    kernel_scratch: bool  # count what kernels allocate inside themselves, which no trace can see

    # Habits of transformers 4.
    always_expands_keys: bool  # SDPA got K and V repeated for each query head, even for the flash kernel
    caches_while_training: bool  # some families' q, k and v outlived their block, even under checkpointing

    @property
    def tokens(self) -> int:
        return self.batch * self.length

    @property
    def hidden_bytes(self) -> int:
        """The hidden states that one unit hands to the next, or their gradient."""
        return self.tokens * self.recipe.shape.hidden * self.recipe.stream_width

    def has_mask(self, window: int | None) -> bool:
        """Whether attention gets a real mask tensor, which rules out SDPA's flash kernel."""
        if self.attention != "sdpa":
            return self.attention == "eager"
        return self.padded or (window is not None and self.length >= window)


def workload_for(spec: Spec, shape: ModelShape, *, kernel_scratch: bool = True) -> Workload:
    """A training pass of the model that is trained."""
    training = spec.training
    return Workload(
        recipe=recipe_for(training, shape, spec.widths),
        batch=spec.sequences_per_pass,
        length=training.seq_len,
        padded=spec.padded,
        attention=attention_used(training, shape),
        has_flash_kernel=spec.machine.gpu.has_flash_attention,
        loss=_loss_code(spec, shape),
        keep_logits=training.keep_logits,
        fused_norms=spec.relies_on_hub_kernels and not shape.is_traced,
        reentrant=spec.layout.reentrant,
        linears_save_inputs=spec.layout.strategy.partitions_on_load,
        kernel_scratch=kernel_scratch,
        always_expands_keys=not training.has("sdpa_groups_queries"),
        caches_while_training=not training.has("bigcode_drops_cache"),
    )


def attention_used(training: Training, shape: ModelShape) -> Attention:
    """The attention that really runs: transformers falls back from SDPA to eager for sinks and capped scores."""
    if training.attention == "sdpa":
        for attention in shape.attentions:
            if attention.sinks or (attention.softcap and training.has("softcap_needs_eager")):
                return "eager"
    return training.attention


def _loss_code(spec: Spec, shape: ModelShape) -> LossCode:
    training = spec.training
    if training.task.objective is Objective.SEQUENCE_SCORE:
        return "score"
    if training.task.objective is Objective.DIVERGENCE:
        return "divergence"
    if spec.fused_loss:
        return "tiled" if spec.fused_loss == "trl" else "liger"
    if training.has("loss_shifts_labels"):
        return "cross_entropy"
    return _transformers4_loss(training, shape)


def _transformers4_loss(training: Training, shape: ModelShape) -> LossCode:
    if shape.uses_layer_norm:
        return "shifted_without_upcast"  # the GPT families had a loss of their own
    return "shifted" if training.has("shared_loss_function") else "shifted_after_upcast"
