"""A model as the estimator sees it: the sizes of its weights and the layout of its blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ckptlaunch.models.quantization import Quantization


class Linear(NamedTuple):
    """An `nn.Linear`: what bitsandbytes quantises and LoRA adapts. The name is its path in the block."""

    name: str
    inputs: int
    outputs: int
    bias: bool = False

    @property
    def parameters(self) -> int:
        return (self.inputs + self.bias) * self.outputs


class Experts(NamedTuple):
    style: str  # mixtral, qwen, deepseek or gpt_oss: they route and gate differently
    total: int
    active: int
    hidden: int
    width: int

    @property
    def bias(self) -> bool:
        return self.style == "gpt_oss"

    @property
    def router(self) -> Linear:
        return Linear("mlp.router" if self.bias else "mlp.gate", self.hidden, self.total, self.bias)

    @property
    def fused(self) -> tuple[Linear, Linear]:
        """One expert's slice of the two 3-D tensors of transformers 5."""
        return (
            Linear("mlp.experts.gate_up_proj", self.hidden, 2 * self.width, self.bias),
            Linear("mlp.experts.down_proj", self.width, self.hidden, self.bias),
        )

    @property
    def separate(self) -> tuple[Linear, ...]:
        """One expert's layers in transformers 4."""
        names = ("w1", "w3", "w2") if self.style == "mixtral" else ("gate_proj", "up_proj", "down_proj")
        sizes = ((self.hidden, self.width), (self.hidden, self.width), (self.width, self.hidden))
        return tuple(Linear(f"mlp.experts.{name}", *size) for name, size in zip(names, sizes, strict=True))


class Block(NamedTuple):
    attention: tuple[Linear, ...]  # in the order they are called
    mlp: tuple[Linear, ...] = ()  # beside experts, the shared ones
    other: int = 0  # parameters outside linear layers: norms, mostly
    window: int | None = None
    experts: Experts | None = None
    name: str = ""  # for a traced model, which of the traced blocks this one is like

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.attention + self.mlp

    @property
    def parameters(self) -> int:
        total = self.other + sum(linear.parameters for linear in self.linears)
        if experts := self.experts:
            total += experts.router.parameters + experts.total * sum(
                part.parameters for part in experts.fused
            )
        return total


class Decoder(NamedTuple):
    """How a known family's forward pass is written, as far as that changes which tensors are alive."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    rotary_dim: int
    residual: str = "pre"  # where the norms sit: pre, post, sandwich, parallel or shared
    norm: str = "rms"  # rms, rms_fp32 (scales before casting back), gemma, layer or bare (no weights)
    rotary: str = "half"  # half, partial (slices and joins again), fp32, pairs or none
    qk_norm: str | None = None  # over each head, or over the whole projection
    qkv: str = "separate"  # separate, sliced, split or latent
    activation: str = "silu"
    attention_dropout: bool = False
    residual_dropout: bool = False
    embedding_dropout: bool = False
    scaled_embedding: bool = False
    scaled_residual: bool = False
    scaled_logits: bool = False
    score_softcap: bool = False
    logit_softcap: bool = False
    sinks: bool = False
    fp32_softmax: bool = True


@dataclass(frozen=True, eq=False)
class ModelShape:
    name: str
    model_type: str
    hidden: int
    vocab: int
    blocks: tuple[Block, ...]
    tied: bool
    decoder: Decoder | None  # None for an architecture that is traced
    origin: str = ""  # where the shape came from, for the plan to say
    positions: int = 0  # rows of a learned position embedding
    final_norm: int = 0
    head_bias: bool = False
    buffer_bytes: int = 0
    tower: Block = Block(())  # noqa: RUF009  weights beside the decoder, such as a vision tower
    quantization: Quantization | None = None
    trace: Callable[[dict[str, Any], list[dict[str, Any]]], dict[str, Any]] | None = None

    @property
    def head(self) -> Linear:
        return Linear("lm_head", self.hidden, self.vocab, self.head_bias)

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @property
    def is_traced(self) -> bool:
        """Whether the architecture has no formula, so that its memory comes from a trace of its code."""
        return self.decoder is None

    @property
    def has_experts(self) -> bool:
        return any(block.experts for block in self.kinds)

    @property
    def has_vision_tower(self) -> bool:
        return not self.is_traced and self.tower.parameters > 0

    @property
    def has_grouped_queries(self) -> bool:
        """Whether several query heads are known to share each key and value head."""
        return self.decoder is not None and self.decoder.kv_heads < self.decoder.heads

    @property
    def has_dropout(self) -> bool:
        """Whether the blocks are known to have dropout of their own."""
        return self.decoder is not None and (self.decoder.attention_dropout or self.decoder.residual_dropout)

    @property
    def uses_layer_norm(self) -> bool:
        """Whether the norms are known to be `nn.LayerNorm`, as in the GPT families. False for a traced model."""
        return self.decoder is not None and self.decoder.norm == "layer"

    @property
    def linear_names(self) -> list[str]:
        """The blocks' linear layers as `lora_targets` names them, sorted."""
        return sorted({linear.name.rpartition(".")[2] for block in self.kinds for linear in block.linears})

    @property
    def uses_every_weight(self) -> bool:
        """Whether each batch is known to give every trainable weight a gradient."""
        return self.decoder is not None and self.tower.parameters == 0

    @cached_property
    def kinds(self) -> frozenset[Block]:
        return frozenset(self.blocks)

    @cached_property
    def parameters(self) -> int:
        embeddings = (self.vocab + self.positions) * self.hidden
        head = self.head.parameters - self.tied * self.vocab * self.hidden
        sizes = {block: block.parameters for block in self.kinds}
        return (
            embeddings
            + sum(map(sizes.__getitem__, self.blocks))
            + self.final_norm
            + head
            + self.tower.parameters
        )
