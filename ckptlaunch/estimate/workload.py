"""One pass of one rank: its batch, and which of the libraries' code runs on it."""

from typing import NamedTuple

from ckptlaunch.estimate.recipe import Recipe, recipe_for
from ckptlaunch.job.choices import Attention
from ckptlaunch.job.tasks import Objective
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.spec import Spec, Training


class Workload(NamedTuple):
    """One pass of one rank."""

    recipe: Recipe
    batch: int  # sequences, so twice the samples where they come in pairs
    length: int
    attention: Attention
    padded: bool
    grouped_queries: bool  # SDPA takes K and V unexpanded
    has_flash_kernel: bool
    loss: str  # see `loss_code`
    keep_logits: bool
    reentrant: bool
    linears_save_inputs: bool  # ZeRO-3's own linear function does, even for a frozen weight
    returns_cache: bool  # every block's q, k and v outlive it, even under checkpointing
    kernel_scratch: bool  # count what kernels allocate inside themselves, which no trace can see

    @property
    def tokens(self) -> int:
        return self.batch * self.length

    def has_mask(self, window: int | None) -> bool:
        """Whether attention gets a real mask tensor, which rules out SDPA's flash kernel."""
        if self.attention != "sdpa":
            return self.attention == "eager"
        return self.padded or (window is not None and self.length >= window)


def workload_for(spec: Spec, shape: ModelShape, kernel_scratch: bool = True) -> Workload:
    training = spec.training
    return Workload(
        recipe=recipe_for(training, shape, spec.widths),
        batch=spec.sequences_per_pass,
        length=training.seq_len,
        attention=attention_used(training, shape),
        padded=spec.padded,
        grouped_queries=training.has("sdpa_groups_queries"),
        has_flash_kernel=spec.machine.gpu.has_flash_attention,
        loss=loss_code(training, shape),
        keep_logits=training.keep_logits,
        reentrant=spec.layout.reentrant,
        linears_save_inputs=spec.layout.strategy.partitions_on_load,
        returns_cache=shape.model_type == "gpt_bigcode" and not training.has("bigcode_drops_cache"),
        kernel_scratch=kernel_scratch,
    )


def attention_used(training: Training, shape: ModelShape) -> Attention:
    """The attention that really runs: transformers falls back from SDPA to eager for sinks and capped scores."""
    decoder = shape.decoder
    if training.attention != "sdpa" or decoder is None:
        return training.attention
    capped = decoder.score_softcap and training.has("softcap_needs_eager")
    return "eager" if decoder.sinks or capped else "sdpa"


def loss_code(training: Training, shape: ModelShape) -> str:
    """Which code turns hidden states into a loss. Each keeps different copies of the logits."""
    if training.task.objective is Objective.SEQUENCE_SCORE:
        return "reward"
    if training.task.objective is Objective.DIVERGENCE:
        return "distill"
    if training.loss == "fused":
        return "liger" if training.uses_liger else "tiled"
    if training.has("loss_shifts_labels"):
        return "plain"
    if shape.uses_layer_norm:
        return "shifted_as_is"  # the GPT families had a loss of their own, with no upcast
    return "shifted" if training.has("shared_loss_function") else "shifted_upcast_first"
