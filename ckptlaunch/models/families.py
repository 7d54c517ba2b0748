"""The model families whose code the estimator follows, each read from its config into a ModelShape."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ckptlaunch.models.config import Config
from ckptlaunch.models.shape import Block, Decoder, Experts, Linear, ModelShape

MAX_LAYERS = 4096
_ACTIVATIONS = ("silu", "swish", "gelu", "gelu_pytorch_tanh", "gelu_new", "relu")

_GEMMA = {
    "head_dim": 256,
    "tie_word_embeddings": True,
    "vocab_size": 256000,
    "hidden_act": "gelu_pytorch_tanh",
}
_GEMMA2 = _GEMMA | {"num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": 4096}
_GPT2 = {
    "n_positions": 1024,
    "resid_pdrop": 0.1,
    "embd_pdrop": 0.1,
    "attn_pdrop": 0.1,
    "tie_word_embeddings": True,
}
_DEEPSEEK = {
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}

# What transformers assumes for keys that a config leaves out.
_DEFAULTS: dict[str, Mapping[str, Any]] = {
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "mixtral": {"num_key_value_heads": 8, "num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen2": {"max_window_layers": 28},
    "qwen3": {"max_window_layers": 28, "head_dim": 128},
    "gemma": _GEMMA,
    "gemma2": _GEMMA2 | {"attn_logit_softcapping": 50, "final_logit_softcapping": 30},
    "gemma3_text": _GEMMA2 | {"vocab_size": 262208, "sliding_window_pattern": 6},
    "olmo3": {"sliding_window": 4096},
    "gpt_oss": {"attention_bias": True, "head_dim": 64, "sliding_window": 128, "num_experts_per_tok": 4},
    "deepseek_v2": _DEEPSEEK | {"n_shared_experts": 2},
    "deepseek_v3": _DEEPSEEK | {"n_shared_experts": 1, "first_k_dense_replace": 3},
    "gpt2": _GPT2 | {"activation_function": "gelu_new"},
    "gpt_bigcode": _GPT2 | {"activation_function": "gelu_pytorch_tanh", "multi_query": True},
    "gpt_neox": {"hidden_act": "gelu", "use_parallel_residual": True, "attention_bias": True},
    "phi": {"hidden_act": "gelu_new"},
    "opt": {"activation_function": "relu", "dropout": 0.1, "tie_word_embeddings": True},
}

_LLAMA_VARIANTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {},
    "mixtral": {},
    "qwen2": {},
    "qwen3": {"qk_norm": "head"},
    "qwen3_moe": {"qk_norm": "head"},
    "gemma": {"norm": "gemma", "scaled_embedding": True},
    "gemma2": {"norm": "gemma", "scaled_embedding": True, "residual": "sandwich"},
    "gemma3_text": {"norm": "gemma", "scaled_embedding": True, "residual": "sandwich", "qk_norm": "head"},
    "phi3": {"qkv": "sliced", "rotary": "partial"},
    "granite": {"scaled_embedding": True, "scaled_residual": True, "scaled_logits": True},
    "olmo": {"norm": "bare", "rotary": "fp32"},
    "olmo2": {"norm": "rms_fp32", "rotary": "fp32", "residual": "post", "qk_norm": "whole"},
    "olmo3": {"norm": "rms_fp32", "rotary": "fp32", "residual": "post", "qk_norm": "whole"},
    "gpt_oss": {"norm": "rms_fp32", "rotary": "pairs", "sinks": True, "fp32_softmax": False},
    "deepseek_v2": {"qkv": "latent", "rotary": "pairs"},
    "deepseek_v3": {"qkv": "latent", "rotary": "pairs"},
}
_EXPERT_STYLES = {"mixtral": "mixtral", "qwen3_moe": "qwen", "gpt_oss": "gpt_oss"}
_EXPERT_STYLES |= {"deepseek_v2": "deepseek", "deepseek_v3": "deepseek"}


def known_shape(name: str, values: Mapping[str, Any]) -> ModelShape | None:
    """None when the architecture, or this variant of it, is not one that the estimator follows."""
    model_type = str(values.get("model_type"))
    reader = _llama_like if model_type in _LLAMA_VARIANTS else _READERS.get(model_type)
    if reader is None or values.get("add_cross_attention"):
        return None
    shape = reader(Config(name, values, _DEFAULTS.get(model_type, {})))
    return shape if shape and shape.decoder and shape.decoder.activation in _ACTIVATIONS else None


def _decoder(
    config: Config, hidden: int, heads: int, kv_heads: int, rotary_share: float, **layout: Any
) -> Decoder:
    head_dim = config.size("head_dim", max(hidden // heads, 1))
    activation = (
        config.get("hidden_activation") or config.get("hidden_act") or config.get("activation_function")
    )
    return Decoder(
        heads,
        kv_heads,
        head_dim,
        head_dim,
        int(head_dim * config.rotary_share(rotary_share)),
        activation=str(activation or "silu"),
        attention_dropout=config.is_on("attention_dropout") or config.is_on("attn_pdrop"),
        residual_dropout=any(map(config.is_on, ("resid_pdrop", "hidden_dropout", "dropout"))),
        **layout,
    )


def _shape(
    config: Config, hidden: int, blocks: tuple[Block, ...], decoder: Decoder, **rest: Any
) -> ModelShape:
    tied = config.is_on("tie_word_embeddings")
    return ModelShape(
        config.name,
        config.get("model_type"),
        hidden,
        config.size("vocab_size"),
        blocks,
        tied,
        decoder,
        **rest,
    )


def _projections(
    prefix: str, hidden: int, decoder: Decoder, bias: bool, output: Linear
) -> tuple[Linear, ...]:
    sizes = {"q": decoder.heads, "k": decoder.kv_heads, "v": decoder.kv_heads}
    return (
        *(Linear(f"{prefix}.{n}_proj", hidden, h * decoder.head_dim, bias) for n, h in sizes.items()),
        output,
    )


def _two_layers(first: str, second: str, hidden: int, width: int, bias: bool = True) -> tuple[Linear, ...]:
    return Linear(first, hidden, width, bias), Linear(second, width, hidden, bias)


def _gated(prefix: str, hidden: int, width: int, bias: bool) -> tuple[Linear, ...]:
    gate = Linear(f"{prefix}.gate_proj", hidden, width, bias)
    return (gate, *_two_layers(f"{prefix}.up_proj", f"{prefix}.down_proj", hidden, width, bias))


def _llama_like(config: Config) -> ModelShape:
    family = config.get("model_type")
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    decoder = _decoder(
        config,
        hidden,
        heads,
        config.size("num_key_value_heads", heads),
        1,
        score_softcap=family == "gemma2" and config.is_on("attn_logit_softcapping"),
        logit_softcap=config.is_on("final_logit_softcapping"),
        **_LLAMA_VARIANTS[family],
    )
    if decoder.qkv == "latent":
        rotary = config.size("qk_rope_head_dim")
        head_dim = config.size("qk_nope_head_dim") + rotary
        decoder = decoder._replace(
            kv_heads=heads, head_dim=head_dim, value_dim=config.size("v_head_dim"), rotary_dim=rotary
        )
    attention, attention_vectors = _llama_attention(config, hidden, decoder)
    norm = 0 if decoder.norm == "bare" else hidden
    width = config.size("intermediate_size")
    dense = Block(
        attention,
        _gated("mlp", hidden, width, config.is_on("mlp_bias")),
        attention_vectors + norm * (4 if decoder.residual == "sandwich" else 2),
    )
    if family == "phi3":
        dense = dense._replace(mlp=(Linear("mlp.gate_up_proj", hidden, 2 * width), dense.mlp[-1]))
    sparse = _with_experts(config, hidden, dense) if family in _EXPERT_STYLES else dense
    layers = range(config.size("num_hidden_layers", largest=MAX_LAYERS))
    kinds = [(_is_sparse(config, layer), _window(config, layer)) for layer in layers]
    # Like blocks are one object, which makes comparing them free.
    made = {kind: (sparse if kind[0] else dense)._replace(window=kind[1]) for kind in set(kinds)}
    blocks = tuple(made[kind] for kind in kinds)
    return _shape(config, hidden, blocks, decoder, final_norm=norm)


def _llama_attention(config: Config, hidden: int, decoder: Decoder) -> tuple[tuple[Linear, ...], int]:
    """The projections, and how many other parameters the attention holds."""
    family = config.get("model_type")
    bias = config.is_on("attention_bias") and family not in ("mistral", "mixtral", "qwen2", "phi3")
    queries, keys = decoder.heads * decoder.head_dim, decoder.kv_heads * decoder.head_dim
    output = Linear("self_attn.o_proj", decoder.heads * decoder.value_dim, hidden, bias)
    if decoder.qkv == "sliced":
        return (Linear("self_attn.qkv_proj", hidden, queries + 2 * keys), output), 0
    if decoder.qkv == "latent":
        q_rank, kv_rank = config.optional_size("q_lora_rank"), config.size("kv_lora_rank")
        low_rank = (
            Linear("self_attn.q_a_proj", hidden, q_rank, bias),
            Linear("self_attn.q_b_proj", q_rank, queries),
        )
        expanded = decoder.heads * (decoder.head_dim - decoder.rotary_dim + decoder.value_dim)
        return (
            *(low_rank if q_rank else (Linear("self_attn.q_proj", hidden, queries),)),
            Linear("self_attn.kv_a_proj_with_mqa", hidden, kv_rank + decoder.rotary_dim, bias),
            Linear("self_attn.kv_b_proj", kv_rank, expanded),
            output,
        ), q_rank + kv_rank
    vectors = {None: 0, "head": 2 * decoder.head_dim, "whole": queries + keys}[decoder.qk_norm]
    return _projections(
        "self_attn", hidden, decoder, bias or family == "qwen2", output
    ), vectors + decoder.sinks * decoder.heads


def _with_experts(config: Config, hidden: int, dense: Block) -> Block:
    style = _EXPERT_STYLES[config.get("model_type")]
    total = next(
        (key for key in ("n_routed_experts", "num_experts") if config.is_on(key)), "num_local_experts"
    )
    width = config.size("moe_intermediate_size" if style in ("qwen", "deepseek") else "intermediate_size")
    shared = config.optional_size("n_shared_experts") * width
    return dense._replace(
        mlp=_gated("mlp.shared_experts", hidden, shared, False) if shared else (),
        experts=Experts(
            style, config.size(total, largest=4096), config.size("num_experts_per_tok"), hidden, width
        ),
    )


def _is_sparse(config: Config, layer: int) -> bool:
    dense_layers = config.get("mlp_only_layers")
    if isinstance(dense_layers, list) and layer in dense_layers:
        return False
    return (
        layer >= config.optional_size("first_k_dense_replace")
        and (layer + 1) % config.size("decoder_sparse_step", 1) == 0
    )


def _window(config: Config, layer: int) -> int | None:
    family, kinds = config.get("model_type"), config.get("layer_types")
    if isinstance(kinds, list) and layer < len(kinds):
        slides = kinds[layer] == "sliding_attention"
    elif family.startswith("qwen"):
        slides = config.is_on("use_sliding_window") and layer >= config.optional_size("max_window_layers")
    elif family in ("gemma2", "gemma3_text", "gpt_oss", "olmo3"):
        slides = (layer + 1) % config.size("sliding_window_pattern", 4 if family == "olmo3" else 2) != 0
    else:
        slides = family in ("mistral", "mixtral", "phi3")
    return (config.optional_size("sliding_window") or None) if slides else None


def _gemma3(config: Config) -> ModelShape | None:
    text, vision = config.get("text_config"), config.get("vision_config")
    if not isinstance(text, dict) or not isinstance(vision, dict) or vision.get("vision_use_head", True):
        return None
    shape = known_shape(config.name, text | {"model_type": "gemma3_text"})
    return shape and replace(
        shape, model_type="gemma3", tower=_siglip(Config(config.name, vision, {}), shape.hidden)
    )


def _siglip(config: Config, text_hidden: int) -> Block:
    hidden, patch = config.size("hidden_size"), config.size("patch_size", 16)
    layers = config.size("num_hidden_layers", largest=MAX_LAYERS)
    attention = tuple(
        Linear(f"self_attn.{name}_proj", hidden, hidden, True) for name in ("q", "k", "v", "out")
    )
    embeddings = (3 * patch**2 + 1 + (config.size("image_size", 224) // patch) ** 2) * hidden
    norms, projector = (4 * layers + 2) * hidden, hidden * text_hidden + hidden
    mlp = _two_layers("mlp.fc1", "mlp.fc2", hidden, config.size("intermediate_size"))
    return Block(attention * layers, mlp * layers, embeddings + norms + projector)


def _layer_norm_shape(
    config: Config,
    hidden: int,
    decoder: Decoder,
    attention: tuple[Linear, ...],
    mlp: tuple[Linear, ...],
    **rest: Any,
) -> ModelShape:
    layers = config.size("n_layer" if config.is_on("n_layer") else "num_hidden_layers", largest=MAX_LAYERS)
    block = Block(attention, mlp, 2 * hidden * (1 if decoder.residual == "shared" else 2))
    return _shape(
        config, hidden, (block,) * layers, decoder._replace(norm="layer"), final_norm=2 * hidden, **rest
    )


def _gpt2(config: Config) -> ModelShape | None:
    if config.is_on("reorder_and_upcast_attn"):
        return None
    hidden, heads = config.size("n_embd"), config.size("n_head")
    kv_heads = 1 if config.is_on("multi_query") else heads
    decoder = _decoder(config, hidden, heads, kv_heads, 0, qkv="split", rotary="none")
    decoder = decoder._replace(
        embedding_dropout=config.is_on("embd_pdrop"), fp32_softmax=config.get("model_type") == "gpt_bigcode"
    )
    qkv = Linear("attn.c_attn", hidden, hidden + 2 * kv_heads * decoder.head_dim, True)
    mlp = _two_layers("mlp.c_fc", "mlp.c_proj", hidden, config.size("n_inner", 4 * hidden))
    attention = (qkv, Linear("attn.c_proj", hidden, hidden, True))
    positions = config.size("n_positions")
    causal_mask = positions**2 * (config.get("model_type") == "gpt_bigcode")
    return _layer_norm_shape(
        config, hidden, decoder, attention, mlp, positions=positions, buffer_bytes=causal_mask
    )


def _gpt_neox(config: Config) -> ModelShape:
    hidden, heads, bias = (
        config.size("hidden_size"),
        config.size("num_attention_heads"),
        config.is_on("attention_bias"),
    )
    residual = "parallel" if config.is_on("use_parallel_residual") else "pre"
    decoder = _decoder(config, hidden, heads, heads, 0.25, qkv="split", rotary="partial", residual=residual)
    attention = (
        Linear("attention.query_key_value", hidden, 3 * hidden, bias),
        Linear("attention.dense", hidden, hidden, bias),
    )
    mlp = _two_layers("mlp.dense_h_to_4h", "mlp.dense_4h_to_h", hidden, config.size("intermediate_size"))
    return _layer_norm_shape(
        config, hidden, decoder._replace(embedding_dropout=decoder.residual_dropout), attention, mlp
    )


def _phi(config: Config) -> ModelShape | None:
    if config.is_on("qk_layernorm"):
        return None
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    layout = {"rotary": "partial", "residual": "shared", "embedding_dropout": config.is_on("embd_pdrop")}
    decoder = _decoder(config, hidden, heads, config.size("num_key_value_heads", heads), 0.5, **layout)
    attention = _projections(
        "self_attn", hidden, decoder, True, Linear("self_attn.dense", hidden, hidden, True)
    )
    mlp = _two_layers("mlp.fc1", "mlp.fc2", hidden, config.size("intermediate_size"))
    return _layer_norm_shape(config, hidden, decoder, attention, mlp, head_bias=True)


def _opt(config: Config) -> ModelShape | None:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    usual = all(
        config.get(key, True)
        for key in ("do_layer_norm_before", "enable_bias", "layer_norm_elementwise_affine")
    )
    if (
        not usual
        or config.size("word_embed_proj_dim", hidden) != hidden
        or config.is_on("_remove_final_layer_norm")
    ):
        return None
    decoder = _decoder(config, hidden, heads, heads, 0, rotary="none")
    attention = _projections(
        "self_attn", hidden, decoder, True, Linear("self_attn.out_proj", hidden, hidden, True)
    )
    mlp = _two_layers("fc1", "fc2", hidden, config.size("ffn_dim"))
    return _layer_norm_shape(
        config, hidden, decoder, attention, mlp, positions=config.size("max_position_embeddings") + 2
    )


_READERS: dict[str, Callable[[Config], ModelShape | None]] = {
    "gemma3": _gemma3,
    "gpt2": _gpt2,
    "gpt_bigcode": _gpt2,
    "gpt_neox": _gpt_neox,
    "phi": _phi,
    "opt": _opt,
}
