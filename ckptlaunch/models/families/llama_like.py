"""Read the config of a model that is built like Llama. `llama_variants` says how each family differs."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from ckptlaunch.models.block_parts import (
    Block,
    Experts,
    ExpertStyle,
    Heads,
    JoinedProjections,
    LatentProjections,
    Linear,
    Mlp,
    Norm,
    NormKind,
    Projections,
    Rotary,
    SelfAttention,
    Wiring,
)
from ckptlaunch.models.config import ModelConfig
from ckptlaunch.models.families.family import read_heads, separate_projections
from ckptlaunch.models.shape import ModelShape

_MAX_EXPERTS = 4096


class LlamaLike(NamedTuple):
    """How a family differs from Llama."""

    norm: NormKind = "rms"
    wiring: Wiring = "pre"
    scaled_embedding: bool = False
    scaled_branches: bool = False
    scaled_logits: bool = False

    projections: Literal["separate", "joined", "latent"] = "separate"
    biases: Literal["as configured", "none", "qkv"] = "as configured"  # of the attention's layers
    qk_norm: Literal["each head", "whole"] | None = None
    rotary: Rotary = "half"
    caps_scores: bool = False  # if the config has a cap; the other families ignore it
    sinks: bool = False
    fp32_softmax: bool = True
    # Whether a layer, by its index, has a sliding window. A config's own `layer_types` comes first.
    slides: Callable[[ModelConfig, int], bool] | None = None

    gate_in_up: bool = False
    experts: ExpertStyle | None = None
    expert_width_key: str = "intermediate_size"

    def read(self, config: ModelConfig) -> ModelShape:
        hidden = config.size("hidden_size")
        return ModelShape(
            name=config.name,
            model_type=config.get("model_type"),
            hidden=hidden,
            blocks=_blocks(self, config, hidden),
            vocab=config.size("vocab_size"),
            scaled_embedding=self.scaled_embedding,
            final_norm=Norm(self.norm, hidden),
            tied=config.is_on("tie_word_embeddings"),
            scaled_logits=self.scaled_logits,
            logit_softcap=config.is_on("final_logit_softcapping"),
        )


def _blocks(variant: LlamaLike, config: ModelConfig, hidden: int) -> tuple[Block, ...]:
    attention = _attention(variant, config, hidden)
    dense = _dense_mlp(variant, config, hidden)
    sparse = _experts(variant, config, hidden) or dense
    # Like blocks are one object, which makes comparing them free.
    made: dict[tuple[bool, int | None], Block] = {}
    blocks = []
    dense_layers = _listed_as_dense(config)
    for layer in range(config.layers()):
        is_sparse = layer not in dense_layers and _is_sparse(config, layer)
        window = _window(variant, config, layer)
        if (is_sparse, window) not in made:
            made[is_sparse, window] = Block(
                mixer=attention._replace(window=window),
                feed_forward=sparse if is_sparse else dense,
                norm=Norm(variant.norm, hidden),
                wiring=variant.wiring,
                dropout=config.has_residual_dropout,
                scaled_branches=variant.scaled_branches,
            )
        blocks.append(made[is_sparse, window])
    return tuple(blocks)


def _attention(variant: LlamaLike, config: ModelConfig, hidden: int) -> SelfAttention:
    heads = _heads(variant, config, hidden)
    bias = variant.biases == "as configured" and config.is_on("attention_bias")
    return SelfAttention(
        heads=heads,
        projections=_projections(variant, config, hidden, heads, bias=bias or variant.biases == "qkv"),
        output=Linear("self_attn.o_proj", heads.queries * heads.value_size, hidden, bias=bias),
        rotary=variant.rotary,
        dropout=config.has_attention_dropout,
        softcap=variant.caps_scores and config.is_on("attn_logit_softcapping"),
        sinks=variant.sinks,
        fp32_softmax=variant.fp32_softmax,
    )


def _heads(variant: LlamaLike, config: ModelConfig, hidden: int) -> Heads:
    queries = config.size("num_attention_heads")
    if variant.projections != "latent":
        keys = config.size("num_key_value_heads", queries)
        return read_heads(config, hidden=hidden, queries=queries, keys=keys, rotary_share=1)
    rotary_size = config.size("qk_rope_head_dim")
    return Heads(
        queries=queries,
        keys=queries,
        size=config.size("qk_nope_head_dim") + rotary_size,
        value_size=config.size("v_head_dim"),
        rotary_size=rotary_size,
    )


def _projections(
    variant: LlamaLike, config: ModelConfig, hidden: int, heads: Heads, *, bias: bool
) -> Projections:
    if variant.projections == "latent":
        return _latent_projections(variant, config, hidden, heads, bias=bias)
    if variant.projections == "joined":
        outputs = (heads.queries + 2 * heads.keys) * heads.size
        return JoinedProjections(
            qkv=Linear("self_attn.qkv_proj", hidden, outputs, bias=bias), cut_by="slices"
        )
    separate = separate_projections(hidden, heads, bias=bias)
    if variant.qk_norm == "each head":
        norm = Norm(variant.norm, heads.size)
        return separate._replace(query_norm=norm, key_norm=norm)
    if variant.qk_norm == "whole":
        return separate._replace(
            query_norm=Norm(variant.norm, separate.query.outputs),
            key_norm=Norm(variant.norm, separate.key.outputs),
        )
    return separate


def _latent_projections(
    variant: LlamaLike, config: ModelConfig, hidden: int, heads: Heads, *, bias: bool
) -> LatentProjections:
    queries = heads.queries * heads.size
    rank = config.size("kv_lora_rank")
    unrotated_keys_and_values = heads.queries * (heads.size - heads.rotary_size + heads.value_size)
    with_whole_queries = LatentProjections(
        compress_query=None,
        query_norm=None,
        query=Linear("self_attn.q_proj", hidden, queries),
        compress=Linear("self_attn.kv_a_proj_with_mqa", hidden, rank + heads.rotary_size, bias=bias),
        latent_norm=Norm(variant.norm, rank),
        expand=Linear("self_attn.kv_b_proj", rank, unrotated_keys_and_values),
    )
    query_rank = config.optional_size("q_lora_rank")
    if not query_rank:
        return with_whole_queries
    return with_whole_queries._replace(
        compress_query=Linear("self_attn.q_a_proj", hidden, query_rank, bias=bias),
        query_norm=Norm(variant.norm, query_rank),
        query=Linear("self_attn.q_b_proj", query_rank, queries),
    )


def _window(variant: LlamaLike, config: ModelConfig, layer: int) -> int | None:
    layer_types = config.get("layer_types")
    if isinstance(layer_types, list) and layer < len(layer_types):
        slides = layer_types[layer] == "sliding_attention"
    else:
        slides = variant.slides is not None and variant.slides(config, layer)
    if slides and config.is_on("sliding_window"):
        return config.size("sliding_window")
    return None


def _dense_mlp(variant: LlamaLike, config: ModelConfig, hidden: int) -> Mlp:
    width = config.size("intermediate_size")
    mlp = _gated_mlp(config, "mlp", hidden=hidden, width=width, bias=config.is_on("mlp_bias"))
    if variant.gate_in_up:
        return mlp._replace(gate=None, up=Linear("mlp.gate_up_proj", hidden, 2 * width), gate_in_up=True)
    return mlp


def _gated_mlp(config: ModelConfig, path: str, *, hidden: int, width: int, bias: bool) -> Mlp:
    return Mlp(
        gate=Linear(f"{path}.gate_proj", hidden, width, bias=bias),
        up=Linear(f"{path}.up_proj", hidden, width, bias=bias),
        down=Linear(f"{path}.down_proj", width, hidden, bias=bias),
        activation=config.activation,
    )


def _experts(variant: LlamaLike, config: ModelConfig, hidden: int) -> Experts | None:
    if variant.experts is None:
        return None
    count_key = next(filter(config.is_on, ("n_routed_experts", "num_experts")), "num_local_experts")
    width = config.size(variant.expert_width_key)
    shared = None
    if shared_width := config.optional_size("n_shared_experts") * width:
        shared = _gated_mlp(config, "mlp.shared_experts", hidden=hidden, width=shared_width, bias=False)
    return Experts(
        style=variant.experts,
        total=config.size(count_key, largest=_MAX_EXPERTS),
        active=config.size("num_experts_per_tok"),
        hidden=hidden,
        width=width,
        activation=config.activation,
        shared=shared,
    )


def _listed_as_dense(config: ModelConfig) -> set[float]:
    listed = config.get("mlp_only_layers")
    return (
        {layer for layer in listed if isinstance(layer, int | float)} if isinstance(listed, list) else set()
    )


def _is_sparse(config: ModelConfig, layer: int) -> bool:
    """Whether a layer has experts, if the family has any and the config does not list it as dense."""
    if layer < config.optional_size("first_k_dense_replace"):
        return False
    return (layer + 1) % config.size("decoder_sparse_step", 1) == 0
