"""A model as the estimator sees it: its embeddings, its blocks and its head."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from ckptlaunch.job.choices import Dtype
from ckptlaunch.models.block_parts import Block, Linear, Norm, OpaqueBlock, SelfAttention
from ckptlaunch.models.quantization import Quantization
from ckptlaunch.models.vision import Vision

if TYPE_CHECKING:
    from ckptlaunch.models.trace_protocol import Structure
    from ckptlaunch.models.tracer import Tracer

_NO_WEIGHTS = OpaqueBlock()

# Model types whose published weights give activations beyond fp16's largest number, 65,504.
_OVERFLOW_IN_FP16 = frozenset(
    ("gemma2", "gemma3", "gemma3n", "gemma4", "glm4", "gpt_oss", "mt5", "plamo2", "t5", "umt5")
)


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelShape:
    name: str
    model_type: str
    origin: str = ""  # where the shape came from, for the plan to say
    hidden: int
    vocab: int

    # Before the blocks.
    positions: int = 0  # rows of a learned position embedding
    scaled_embedding: bool = False
    embedding_dropout: bool = False

    blocks: tuple[Block | OpaqueBlock, ...]

    # After the blocks.
    final_norm: Norm | None = None  # a traced model's is among `others`
    tied: bool  # the head uses the embedding's weight
    head_bias: bool = False
    scaled_logits: bool = False
    logit_softcap: bool = False

    tower: OpaqueBlock = _NO_WEIGHTS  # the vision tower
    others: OpaqueBlock = _NO_WEIGHTS  # any further weights outside the blocks, such as the tower's projector
    vision: Vision | None = None  # None also for a tower whose images cannot be counted
    max_positions: int | None = None  # the longest sequence that the config provides for, if it says
    reads_whole_sequence: bool = False  # other than by attention, as a rotation scaled by the length does
    buffer_bytes: int = 0
    stored_dtype: Dtype | None = None  # of the checkpoint's weights, if that is known
    stored_labels: int | None = None  # the outputs of the checkpoint's head, if it is a classifier
    quantization: Quantization | None = None

    tracer: "Tracer | None" = None  # for an architecture that has no formula, and for any vision tower
    structure: "Structure | None" = None  # of an architecture that has no formula
    installed_kernels: tuple[str, ...] = ()  # of `kernel_packages`, those that need no hub

    @property
    def head(self) -> Linear:
        return Linear("lm_head", self.hidden, self.vocab, bias=self.head_bias)

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @cached_property
    def layers_of_kind(self) -> Mapping[Block | OpaqueBlock, int]:
        """How often each distinct block occurs. What is worked out for one serves all that are like it."""
        return Counter(self.blocks)

    @cached_property
    def kinds(self) -> tuple[Block | OpaqueBlock, ...]:
        return tuple(self.layers_of_kind)

    @cached_property
    def order_of_kinds(self) -> tuple[int, ...]:
        """Each layer's place in `kinds`."""
        return tuple(map(self.kinds.index, self.blocks))

    @cached_property
    def attentions(self) -> tuple[SelfAttention, ...]:
        """The softmax attention of each distinct block that is known to have it."""
        return tuple(attention for block in self.kinds for attention in block.attentions)

    @cached_property
    def parameters(self) -> int:
        embeddings = (self.vocab + self.positions) * self.hidden
        blocks = sum(block.parameters * layers for block, layers in self.layers_of_kind.items())
        final_norm = self.final_norm.parameters if self.final_norm else 0
        shared_with_embeddings = self.vocab * self.hidden if self.tied else 0
        head = self.head.parameters - shared_with_embeddings
        return embeddings + blocks + final_norm + head + self.tower.parameters + self.others.parameters

    @property
    def is_traced(self) -> bool:
        """Whether the architecture has no formula, so that its memory comes from a trace of its code."""
        return self.structure is not None

    @cached_property
    def has_experts(self) -> bool:
        if self.structure:
            return self.structure["has_experts"]
        return any(block.experts for block in self.kinds)

    @property
    def has_vision_tower(self) -> bool:
        return self.tower.parameters > 0

    @property
    def kernel_packages(self) -> tuple[str, ...]:
        """The packages that have kernels for its linear-attention or state-space layers."""
        return tuple(self.structure["kernel_packages"]) if self.structure else ()

    def kernels_that_run(self, *, from_hub: bool) -> tuple[str, ...]:
        return tuple(each for each in self.kernel_packages if from_hub or each in self.installed_kernels)

    @property
    def refused_targets(self) -> Mapping[str, str]:
        """The `linear_names` that cannot take an adapter, each with the reason."""
        return self.structure["refused_targets"] if self.structure else {}

    @property
    def overflows_in_fp16(self) -> bool:
        return self.model_type.removesuffix("_text") in _OVERFLOW_IN_FP16

    @cached_property
    def supports_context_parallel(self) -> bool:
        """Whether every block is known to mix tokens by plain causal attention alone, which is all that a ring does."""
        if self.structure and (
            self.structure["has_own_attention"] or not self.structure["supports_context_parallel"]
        ):
            return False
        if not all(len(block.attentions) == 1 for block in self.kinds) or self.kernel_packages:
            return False
        if self.reads_whole_sequence:
            return False
        return not any(each.window or each.sinks or each.softcap for each in self.attentions)

    @cached_property
    def can_tile_mlp(self) -> bool:
        """Whether some block is known to have a dense MLP."""
        return any(block.has_known_mlp for block in self.kinds)

    @property
    def has_grouped_queries(self) -> bool:
        """Whether several query heads are known to share each key and value head."""
        return any(attention.heads.keys < attention.heads.queries for attention in self.attentions)

    @property
    def has_dropout(self) -> bool:
        """Whether the blocks are known to have dropout of their own."""
        on_branches = any(block.dropout for block in self.kinds if isinstance(block, Block))
        return on_branches or any(attention.dropout for attention in self.attentions)

    @property
    def uses_layer_norm(self) -> bool:
        """Whether the norms are known to be `nn.LayerNorm`, as in the GPT families. False for a traced model."""
        return self.final_norm is not None and self.final_norm.kind == "layer"

    @property
    def linear_names(self) -> list[str]:
        """The linear layers but the head, as `lora_targets` names them, sorted."""
        parts = (*self.kinds, self.tower, self.others)
        return sorted({linear.short_name for part in parts for linear in part.linears})

    @property
    def uses_every_weight(self) -> bool:
        """Whether each batch is known to give every trainable weight a gradient."""
        return not self.is_traced and not self.has_vision_tower
