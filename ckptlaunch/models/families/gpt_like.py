"""The families with LayerNorm and an ungated MLP. Their configs have little in common, so each has a reader."""

from dataclasses import replace

from ckptlaunch.models.block_parts import Block, JoinedProjections, Linear, Norm, SelfAttention
from ckptlaunch.models.config import ModelConfig
from ckptlaunch.models.families.family import Family, plain_mlp, read_heads, separate_projections
from ckptlaunch.models.shape import ModelShape


def _stack_of(block: Block, config: ModelConfig) -> ModelShape:
    """A model whose layers are all this block."""
    layers = config.layers("n_layer") if config.is_on("n_layer") else config.layers()
    return ModelShape(
        name=config.name,
        model_type=config.get("model_type"),
        hidden=block.norm.size,
        vocab=config.size("vocab_size"),
        blocks=(block,) * layers,
        final_norm=block.norm,
        tied=config.is_on("tie_word_embeddings"),
    )


def _gpt2(config: ModelConfig, *, is_bigcode: bool = False) -> ModelShape | None:
    if config.is_on("reorder_and_upcast_attn"):
        return None
    hidden = config.size("n_embd")
    queries = config.size("n_head")
    keys = 1 if config.is_on("multi_query") else queries
    heads = read_heads(config, hidden=hidden, queries=queries, keys=keys, rotary_share=0)
    qkv = Linear("attn.c_attn", hidden, hidden + 2 * keys * heads.size, bias=True)
    attention = SelfAttention(
        heads=heads,
        projections=JoinedProjections(qkv=qkv, cut_by="split", cached_in_transformers4=is_bigcode),
        output=Linear("attn.c_proj", hidden, hidden, bias=True),
        rotary="none",
        dropout=config.has_attention_dropout,
        fp32_softmax=is_bigcode,
    )
    width = config.size("n_inner", 4 * hidden)
    mlp = plain_mlp(config, "mlp.c_fc", "mlp.c_proj", hidden=hidden, width=width)
    block = Block(
        mixer=attention,
        feed_forward=mlp._replace(dropout=config.has_residual_dropout),
        norm=Norm("layer", hidden),
        dropout=config.has_residual_dropout,
        holds_mixer_output=True,
    )
    positions = config.size("n_positions")
    return replace(
        _stack_of(block, config),
        positions=positions,
        embedding_dropout=config.is_on("embd_pdrop"),
        buffer_bytes=positions**2 if is_bigcode else 0,  # a boolean causal mask
    )


def _gpt_bigcode(config: ModelConfig) -> ModelShape | None:
    return _gpt2(config, is_bigcode=True)


def _gpt_neox(config: ModelConfig) -> ModelShape:
    hidden = config.size("hidden_size")
    queries = config.size("num_attention_heads")
    bias = config.is_on("attention_bias")
    qkv = Linear("attention.query_key_value", hidden, 3 * hidden, bias=bias)
    attention = SelfAttention(
        heads=read_heads(config, hidden=hidden, queries=queries, keys=queries, rotary_share=0.25),
        projections=JoinedProjections(qkv=qkv, cut_by="split"),
        output=Linear("attention.dense", hidden, hidden, bias=bias),
        rotary="partial",
        dropout=config.has_attention_dropout,
    )
    width = config.size("intermediate_size")
    block = Block(
        mixer=attention,
        feed_forward=plain_mlp(config, "mlp.dense_h_to_4h", "mlp.dense_4h_to_h", hidden=hidden, width=width),
        norm=Norm("layer", hidden),
        wiring="parallel" if config.is_on("use_parallel_residual") else "pre",
        dropout=config.has_residual_dropout,
        holds_mixer_output=True,
    )
    return replace(_stack_of(block, config), embedding_dropout=block.dropout)


def _phi(config: ModelConfig) -> ModelShape | None:
    if config.is_on("qk_layernorm"):
        return None
    hidden = config.size("hidden_size")
    queries = config.size("num_attention_heads")
    keys = config.size("num_key_value_heads", queries)
    heads = read_heads(config, hidden=hidden, queries=queries, keys=keys, rotary_share=0.5)
    attention = SelfAttention(
        heads=heads,
        projections=separate_projections(hidden, heads, bias=True),
        output=Linear("self_attn.dense", hidden, hidden, bias=True),
        rotary="partial",
        dropout=config.has_attention_dropout,
    )
    width = config.size("intermediate_size")
    block = Block(
        mixer=attention,
        feed_forward=plain_mlp(config, "mlp.fc1", "mlp.fc2", hidden=hidden, width=width),
        norm=Norm("layer", hidden),
        wiring="shared",
        dropout=config.has_residual_dropout,
    )
    return replace(_stack_of(block, config), embedding_dropout=config.is_on("embd_pdrop"), head_bias=True)


_USUALLY_ON_IN_OPT = ("do_layer_norm_before", "enable_bias", "layer_norm_elementwise_affine")


def _opt(config: ModelConfig) -> ModelShape | None:
    hidden = config.size("hidden_size")
    queries = config.size("num_attention_heads")
    if not all(map(config.is_on, _USUALLY_ON_IN_OPT)) or config.is_on("_remove_final_layer_norm"):
        return None
    if config.size("word_embed_proj_dim", hidden) != hidden:
        return None
    heads = read_heads(config, hidden=hidden, queries=queries, keys=queries, rotary_share=0)
    attention = SelfAttention(
        heads=heads,
        projections=separate_projections(hidden, heads, bias=True),
        output=Linear("self_attn.out_proj", hidden, hidden, bias=True),
        rotary="none",
        dropout=config.has_attention_dropout,
    )
    block = Block(
        mixer=attention,
        feed_forward=plain_mlp(config, "fc1", "fc2", hidden=hidden, width=config.size("ffn_dim")),
        norm=Norm("layer", hidden),
        dropout=config.has_residual_dropout,
    )
    positions = config.size("max_position_embeddings") + 2  # OPT's positions start at 2
    return replace(_stack_of(block, config), positions=positions)


_GPT2_DEFAULTS = {
    "n_positions": 1024,
    "resid_pdrop": 0.1,
    "embd_pdrop": 0.1,
    "attn_pdrop": 0.1,
    "tie_word_embeddings": True,
}

GPT_FAMILIES = {
    "gpt2": Family(_gpt2, defaults=_GPT2_DEFAULTS | {"activation_function": "gelu_new"}),
    "gpt_bigcode": Family(
        _gpt_bigcode,
        defaults=_GPT2_DEFAULTS | {"activation_function": "gelu_pytorch_tanh", "multi_query": True},
    ),
    "gpt_neox": Family(
        _gpt_neox,
        defaults={"hidden_act": "gelu", "use_parallel_residual": True, "attention_bias": True},
    ),
    "phi": Family(_phi, defaults={"hidden_act": "gelu_new"}),
    "opt": Family(
        _opt,
        defaults={"activation_function": "relu", "dropout": 0.1, "tie_word_embeddings": True}
        | dict.fromkeys(_USUALLY_ON_IN_OPT, True),
    ),
}
