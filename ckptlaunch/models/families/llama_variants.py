"""The families that are built like Llama: how each differs from it, and the defaults of its config."""

from collections.abc import Callable, Mapping
from typing import Any

from ckptlaunch.models.config import ModelConfig
from ckptlaunch.models.families.family import Family
from ckptlaunch.models.families.llama_like import LlamaLike


def _family(variant: LlamaLike, defaults: Mapping[str, Any] | None = None) -> Family:
    return Family(variant.read, defaults or {})


def _every_layer(config: ModelConfig, layer: int) -> bool:
    return True


def _later_layers(config: ModelConfig, layer: int) -> bool:
    return config.is_on("use_sliding_window") and layer >= config.optional_size("max_window_layers")


def _all_but_one_in(usual_period: int) -> Callable[[ModelConfig, int], bool]:
    def slides(config: ModelConfig, layer: int) -> bool:
        return (layer + 1) % config.size("sliding_window_pattern", usual_period) != 0

    return slides


# What the generations of one line have in common.
_GEMMA = LlamaLike(norm="gemma", scaled_embedding=True)
_GEMMA_DEFAULTS = {
    "head_dim": 256,
    "tie_word_embeddings": True,
    "vocab_size": 256000,
    "hidden_act": "gelu_pytorch_tanh",
}
_GEMMA2_DEFAULTS = _GEMMA_DEFAULTS | {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
}
_QWEN3 = LlamaLike(qk_norm="each head", slides=_later_layers)
_OLMO2 = LlamaLike(norm="rms_fp32", rotary="fp32", wiring="post", qk_norm="whole")
_DEEPSEEK = LlamaLike(
    projections="latent",
    rotary="pairs",
    experts="deepseek",
    expert_width_key="moe_intermediate_size",
)
_DEEPSEEK_DEFAULTS = {
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_DEEPSEEK_V3 = _family(
    _DEEPSEEK, defaults=_DEEPSEEK_DEFAULTS | {"n_shared_experts": 1, "first_k_dense_replace": 3}
)

LLAMA_FAMILIES = {
    "llama": _family(LlamaLike()),
    "mistral": _family(
        LlamaLike(biases="none", slides=_every_layer),
        defaults={"num_key_value_heads": 8, "sliding_window": 4096},
    ),
    "mixtral": _family(
        LlamaLike(biases="none", slides=_every_layer, experts="mixtral"),
        defaults={"num_key_value_heads": 8, "num_local_experts": 8, "num_experts_per_tok": 2},
    ),
    "qwen2": _family(LlamaLike(biases="qkv", slides=_later_layers), defaults={"max_window_layers": 28}),
    "qwen3": _family(_QWEN3, defaults={"max_window_layers": 28, "head_dim": 128}),
    "qwen3_moe": _family(_QWEN3._replace(experts="qwen", expert_width_key="moe_intermediate_size")),
    "gemma": _family(_GEMMA, defaults=_GEMMA_DEFAULTS),
    "gemma2": _family(
        _GEMMA._replace(wiring="sandwich", caps_scores=True, slides=_all_but_one_in(2)),
        defaults=_GEMMA2_DEFAULTS | {"attn_logit_softcapping": 50, "final_logit_softcapping": 30},
    ),
    "gemma3_text": _family(
        _GEMMA._replace(wiring="sandwich", qk_norm="each head", slides=_all_but_one_in(6)),
        defaults=_GEMMA2_DEFAULTS | {"vocab_size": 262208},
    ),
    "phi3": _family(
        LlamaLike(projections="joined", biases="none", rotary="partial", slides=_every_layer, gate_in_up=True)
    ),
    "granite": _family(LlamaLike(scaled_embedding=True, scaled_branches=True, scaled_logits=True)),
    "olmo": _family(LlamaLike(norm="bare", rotary="fp32")),
    "olmo2": _family(_OLMO2),
    "olmo3": _family(_OLMO2._replace(slides=_all_but_one_in(4)), defaults={"sliding_window": 4096}),
    "gpt_oss": _family(
        LlamaLike(
            norm="rms_fp32",
            rotary="pairs",
            sinks=True,
            fp32_softmax=False,
            slides=_all_but_one_in(2),
            experts="gpt_oss",
        ),
        defaults={"attention_bias": True, "head_dim": 64, "sliding_window": 128, "num_experts_per_tok": 4},
    ),
    "deepseek_v2": _family(_DEEPSEEK, defaults=_DEEPSEEK_DEFAULTS | {"n_shared_experts": 2}),
    "deepseek_v3": _DEEPSEEK_V3,
    "kimi_k2": _DEEPSEEK_V3,  # transformers has no type of this name, and the checkpoint names DeepSeek's class
}
