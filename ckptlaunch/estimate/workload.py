"""One pass of one rank: its batch, and which of the libraries' code runs on it."""

from typing import Literal, NamedTuple

from ckptlaunch.estimate.liger import LigerLayers, liger_layers_of
from ckptlaunch.estimate.recipe import Recipe, recipe_for
from ckptlaunch.job.tasks import Objective
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.spec import Spec, Training
from ckptlaunch.spec.widths import HALF

AttentionCode = Literal["sdpa", "flash", "eager"]  # FlashAttention 3 keeps the same tensors as 2

# The code that turns hidden states into a loss. Each keeps different copies of the logits.
LossCode = Literal[
    "cross_entropy",  # transformers' own, on an fp32 copy of the logits
    "tiled",  # TRL's fused loss
    "liger",
    "chunked",  # `run`'s fused loss, on torch's `linear_cross_entropy`
    "recomputed",  # `run`'s where that does not serve: the model's own head, a checkpointed chunk at a time
    "half",  # a hand-written one, on the logits as the head gives them
    "score",  # a reward model's
    "divergence",  # from a teacher's logits
    "tiled_divergence",  # likewise, by TRL's kernel, which takes both models' hidden states
    "selective",  # older TRL's log-probabilities, from the whole logits of a completion
    "none",  # the logits are the result, as a teacher's are
    "hidden",  # the head does not run
    # transformers 4 shifted the logits, where its successor shifts the labels.
    "shifted",
    "shifted_after_upcast",
    "shifted_without_upcast",
]


class Workload(NamedTuple):
    recipe: Recipe
    batch: int  # sequences, so twice the samples where they come in pairs
    length: int  # this rank's share of each
    completion: int  # the generated tokens at the end of each, which alone are scored; 0 with none
    context: int  # the ranks that share each sequence, by ring attention
    ring_gathers_keys: bool  # they gather all its keys and values at once, and do not pass them on
    padded: bool
    images: int  # in the whole pass
    image_pixels: int  # of each; 0 with none
    attention: AttentionCode
    has_flash_kernel: bool
    loss: LossCode
    keep_logits: bool
    hub_kernels: bool  # they run in place of some layers, of which a replay counts each Llama-style RMSNorm
    liger: LigerLayers
    compiled: bool  # the blocks are
    mlp_tiles: int
    reentrant: bool
    linears_save_inputs: bool  # ZeRO-3's own linear function does, even for a frozen weight
    kernel_scratch: bool  # count what kernels allocate inside themselves, which no trace can see

    experts_unsort_first: bool  # before they weight their rows, as recent releases do

    # Habits of transformers 4.
    always_expands_keys: bool  # SDPA got K and V repeated for each query head, even for the flash kernel
    caches_while_training: bool  # some families' q, k and v outlived their block, even under checkpointing

    adapters_are_off: bool = False  # so that the model serves as its own reference

    @property
    def tokens(self) -> int:
        return self.batch * self.length

    @property
    def sequence_length(self) -> int:
        return self.length * self.context

    @property
    def hidden_bytes(self) -> int:
        """The hidden states that one unit hands to the next, or their gradient."""
        return self.tokens * self.recipe.shape.hidden * self.recipe.stream_width

    @property
    def loss_runs_inside_head(self) -> bool:
        """Whether the loss is taken before the head's module returns, and so within a strategy's hooks."""
        return self.loss in ("chunked", "recomputed", "tiled", "tiled_divergence")

    def with_batch(self, sequences: int) -> "Workload":
        """The same pass over another number of sequences, each of which has as many images as before."""
        return self._replace(batch=sequences, images=self.images // self.batch * sequences)

    def has_mask(self, window: int | None) -> bool:
        """Whether attention gets a real mask tensor, which rules out SDPA's flash kernel."""
        if self.attention != "sdpa":
            return self.attention == "eager"
        return self.padded or (window is not None and self.length >= window)


def workload_for(spec: Spec, shape: ModelShape, *, kernel_scratch: bool = True) -> Workload:
    """A training pass of the model that is trained."""
    training = spec.training
    recipe = recipe_for(training, shape, spec.widths)
    context = spec.mesh.context
    images_need_mask = training.images > 0 and shape.vision is not None and shape.vision.needs_mask
    may_have_mask = spec.padded or images_need_mask
    return Workload(
        recipe=recipe,
        batch=spec.sequences_per_pass,
        length=_share_of_sequence(spec.longest_row, context),
        completion=spec.generated_lengths[1] if training.generates else 0,
        context=context,
        ring_gathers_keys=context > 1 and spec.overrides.ring_gathers_keys,
        padded=may_have_mask and context == 1,  # ring attention takes none
        images=training.images * spec.sequences_per_pass,
        image_pixels=_image_pixels(training, shape),
        attention=attention_used(training, shape),
        has_flash_kernel=spec.machine.gpu.has_flash_attention,
        loss=_loss_code(spec, recipe),
        keep_logits=training.keep_logits,
        hub_kernels=spec.relies_on_hub_kernels,
        liger=liger_layers_of(training, shape.model_type),
        compiled=counts_compile(training),
        mlp_tiles=spec.layout.mlp_tiles,
        reentrant=spec.layout.reentrant,
        linears_save_inputs=spec.layout.strategy.partitions_on_load,
        kernel_scratch=kernel_scratch,
        experts_unsort_first=training.has("experts_unsort_before_weighting"),
        always_expands_keys=not training.has("sdpa_groups_queries"),
        caches_while_training=not training.has("bigcode_drops_cache"),
    )


def counts_compile(training: Training) -> bool:
    """Whether what compiling saves is counted. Quantised layers and DoRA may break the graph, so there it is not."""
    return training.compile and not training.is_quantised and not training.lora_dora


def _image_pixels(training: Training, shape: ModelShape) -> int:
    if not training.images or shape.vision is None:
        return 0
    return training.image_pixels or shape.vision.largest_pixels(training.images, training.seq_len)


def _share_of_sequence(length: int, ranks: int) -> int:
    """Each of several ranks takes two chunks of one size, so the sequence is padded to a multiple of those."""
    return length if ranks == 1 else 2 * -(-length // (2 * ranks))


def attention_used(training: Training, shape: ModelShape) -> AttentionCode:
    """The attention that really runs: transformers falls back from SDPA to eager for sinks and capped scores."""
    if training.attention == "sdpa":
        for attention in shape.attentions:
            if attention.sinks or (attention.softcap and training.has("softcap_needs_eager")):
                return "eager"
    return "flash" if training.attention == "flash3" else training.attention


def _loss_code(spec: Spec, recipe: Recipe) -> LossCode:
    training = spec.training
    if training.task.objective is Objective.SEQUENCE_SCORE:
        return "score"
    if training.task.objective is Objective.DIVERGENCE:
        return "tiled_divergence" if training.generates and training.has("trl_fused_head") else "divergence"
    if spec.fused_loss == "torch":
        return "chunked" if _suits_linear_cross_entropy(training, recipe) else "recomputed"
    if spec.fused_loss:
        return "tiled" if spec.fused_loss == "trl" else "liger"
    if training.generates:
        return "selective"
    if spec.layout.loss == "half":
        return "half"
    if training.has("loss_shifts_labels"):
        return "cross_entropy"
    return _transformers4_loss(training, recipe.shape)


def _suits_linear_cross_entropy(training: Training, recipe: Recipe) -> bool:
    """It takes a head that PEFT has not wrapped, and nothing between that and the loss.

    `run` also keeps a trained head from it unless that computes in fp32, as its 16-bit gradient would be coarse.
    """
    shape = recipe.shape
    is_wrapped = not recipe.full and (recipe.trains_head or recipe.rank_on(recipe.head) > 0)
    changes_logits = shape.scaled_logits or shape.logit_softcap
    trains_in_half = recipe.full and (recipe.widths.autocast or recipe.widths.weights == HALF)
    return training.has("linear_cross_entropy") and not (is_wrapped or changes_logits or trains_in_half)


def _transformers4_loss(training: Training, shape: ModelShape) -> LossCode:
    if shape.uses_layer_norm:
        return "shifted_without_upcast"  # the GPT families had a loss of their own
    return "shifted" if training.has("shared_loss_function") else "shifted_after_upcast"
