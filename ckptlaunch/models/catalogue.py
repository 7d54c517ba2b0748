"""The shapes of much fine-tuned models, so that they plan offline and without a token.

The numbers are those in each model's published config.json. Chat and instruct variants share the
base model's shape. The models that have no formula are in `traced_models.json`, and their traces in `traces/`.
"""

import json
import re
from pathlib import Path
from typing import Any


def _config(
    model_type: str, layers: int, hidden: int, mlp: int, heads: int, kv_heads: int, vocab: int, **rest: Any
) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "dtype": "bfloat16",
        **rest,
    }


def _gpt2(
    model_type: str, layers: int, hidden: int, heads: int, vocab: int, positions: int
) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "n_layer": layers,
        "n_embd": hidden,
        "n_head": heads,
        "vocab_size": vocab,
        "n_positions": positions,
    }


def _gemma3(*sizes: int, head_dim: int) -> dict[str, Any]:
    vision = {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
    }
    return {
        "model_type": "gemma3",
        "dtype": "bfloat16",
        "text_config": _config("gemma3_text", *sizes, head_dim=head_dim, sliding_window=1024),
        "vision_config": vision | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
    }


def _qwen3_moe(*sizes: int, expert_width: int) -> dict[str, Any]:
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": expert_width}
    return _config("qwen3_moe", *sizes, head_dim=128, **experts)


def _deepseek_v3(*, heads: int, vocab: int, experts: int, **rest: Any) -> dict[str, Any]:
    routing = {"n_routed_experts": experts, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
    return _config("deepseek_v3", 61, 7168, 18432, heads, heads, vocab, **routing, **_FP8, **rest)


_TIED = {"tie_word_embeddings": True}
_FP16 = {"dtype": "float16"}
_NO_ONE_DTYPE = {"dtype": None}  # the variants differ in it
_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
_MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}

# The numbers of a row are its layers, hidden size, MLP width, heads, key and value heads, and vocabulary.
_WITH_A_FORMULA: dict[str, dict[str, Any]] = {
    "meta-llama/Llama-2-7b-hf": _config("llama", 32, 4096, 11008, 32, 32, 32000, **_FP16),
    "meta-llama/Llama-2-13b-hf": _config("llama", 40, 5120, 13824, 40, 40, 32000, **_FP16),
    "meta-llama/Llama-2-70b-hf": _config("llama", 80, 8192, 28672, 64, 8, 32000, **_FP16),
    "meta-llama/Meta-Llama-3-8B": _config("llama", 32, 4096, 14336, 32, 8, 128256),
    "meta-llama/Meta-Llama-3-70B": _config("llama", 80, 8192, 28672, 64, 8, 128256),
    "meta-llama/Llama-3.1-8B": _config("llama", 32, 4096, 14336, 32, 8, 128256),
    "meta-llama/Llama-3.1-70B": _config("llama", 80, 8192, 28672, 64, 8, 128256),
    "meta-llama/Llama-3.1-405B": _config("llama", 126, 16384, 53248, 128, 8, 128256),
    "meta-llama/Llama-3.2-1B": _config("llama", 16, 2048, 8192, 32, 8, 128256, **_TIED),
    "meta-llama/Llama-3.2-3B": _config("llama", 28, 3072, 8192, 24, 8, 128256, **_TIED),
    "meta-llama/Llama-3.3-70B-Instruct": _config("llama", 80, 8192, 28672, 64, 8, 128256),
    "mistralai/Mistral-7B-v0.1": _config("mistral", 32, 4096, 14336, 32, 8, 32000),
    "mistralai/Mistral-7B-v0.3": _config("mistral", 32, 4096, 14336, 32, 8, 32768, sliding_window=None),
    "mistral-community/Mistral-7B-v0.2": _config(
        "mistral", 32, 4096, 14336, 32, 8, 32000, sliding_window=None
    ),
    "mistralai/Mixtral-8x7B-v0.1": _config("mixtral", 32, 4096, 14336, 32, 8, 32000),
    "Qwen/Qwen2.5-0.5B": _config("qwen2", 24, 896, 4864, 14, 2, 151936, **_TIED),
    "Qwen/Qwen2.5-1.5B": _config("qwen2", 28, 1536, 8960, 12, 2, 151936, **_TIED),
    "Qwen/Qwen2.5-3B": _config("qwen2", 36, 2048, 11008, 16, 2, 151936, **_TIED),
    "Qwen/Qwen2.5-7B": _config("qwen2", 28, 3584, 18944, 28, 4, 152064),
    "Qwen/Qwen2.5-14B": _config("qwen2", 48, 5120, 13824, 40, 8, 152064),
    "Qwen/Qwen2.5-32B": _config("qwen2", 64, 5120, 27648, 40, 8, 152064),
    "Qwen/Qwen2.5-72B": _config("qwen2", 80, 8192, 29568, 64, 8, 152064),
    "Qwen/Qwen2.5-Coder-1.5B": _config("qwen2", 28, 1536, 8960, 12, 2, 151936, **_TIED),
    "Qwen/Qwen3-0.6B": _config("qwen3", 28, 1024, 3072, 16, 8, 151936, **_TIED),
    "Qwen/Qwen3-1.7B": _config("qwen3", 28, 2048, 6144, 16, 8, 151936, **_TIED),
    "Qwen/Qwen3-4B": _config("qwen3", 36, 2560, 9728, 32, 8, 151936, **_TIED),
    "Qwen/Qwen3-8B": _config("qwen3", 36, 4096, 12288, 32, 8, 151936),
    "Qwen/Qwen3-14B": _config("qwen3", 40, 5120, 17408, 40, 8, 151936),
    "Qwen/Qwen3-32B": _config("qwen3", 64, 5120, 25600, 64, 8, 151936),
    "Qwen/Qwen3-30B-A3B": _qwen3_moe(48, 2048, 6144, 32, 4, 151936, expert_width=768),
    "Qwen/Qwen3-235B-A22B": _qwen3_moe(94, 4096, 12288, 64, 4, 151936, expert_width=1536),
    "google/gemma-2-2b": _config("gemma2", 26, 2304, 9216, 8, 4, 256000, **_NO_ONE_DTYPE),
    "google/gemma-2-9b": _config("gemma2", 42, 3584, 14336, 16, 8, 256000, **_NO_ONE_DTYPE),
    "google/gemma-2-27b": _config("gemma2", 46, 4608, 36864, 32, 16, 256000, head_dim=128, **_NO_ONE_DTYPE),
    "google/gemma-3-1b-it": _config("gemma3_text", 26, 1152, 6912, 4, 1, 262144, sliding_window=512),
    "google/gemma-3-4b-it": _gemma3(34, 2560, 10240, 8, 4, 262208, head_dim=256),
    "google/gemma-3-12b-it": _gemma3(48, 3840, 15360, 16, 8, 262208, head_dim=256),
    "google/gemma-3-27b-it": _gemma3(62, 5376, 21504, 32, 16, 262208, head_dim=128),
    "microsoft/Phi-3-mini-4k-instruct": _config("phi3", 32, 3072, 8192, 32, 32, 32064, sliding_window=2047),
    "microsoft/Phi-3-mini-128k-instruct": _config(
        "phi3", 32, 3072, 8192, 32, 32, 32064, sliding_window=262144
    ),
    "microsoft/Phi-4-mini-instruct": _config(
        "phi3", 32, 3072, 8192, 24, 8, 200064, sliding_window=262144, partial_rotary_factor=0.75, **_TIED
    ),
    "microsoft/phi-4": _config("phi3", 40, 5120, 17920, 40, 10, 100352),
    "HuggingFaceTB/SmolLM2-135M": _config("llama", 30, 576, 1536, 9, 3, 49152, **_TIED),
    "HuggingFaceTB/SmolLM2-360M": _config("llama", 32, 960, 2560, 15, 5, 49152, **_TIED),
    "HuggingFaceTB/SmolLM2-1.7B": _config("llama", 24, 2048, 8192, 32, 32, 49152, **_TIED),
    "TinyLlama/TinyLlama-1.1B-Chat-v1.0": _config("llama", 22, 2048, 5632, 32, 4, 32000),
    "01-ai/Yi-34B": _config("llama", 60, 7168, 20480, 56, 8, 64000),
    "allenai/OLMo-2-1124-7B": _config("olmo2", 32, 4096, 11008, 32, 32, 100352, **_NO_ONE_DTYPE),
    "allenai/Olmo-3-1025-7B": _config("olmo3", 32, 4096, 11008, 32, 32, 100278),
    "deepseek-ai/deepseek-coder-1.3b-instruct": _config("llama", 24, 2048, 5504, 16, 16, 32256),
    "deepseek-ai/DeepSeek-V2-Lite": _config(
        "deepseek_v2",
        27,
        2048,
        10944,
        16,
        16,
        102400,
        q_lora_rank=None,
        first_k_dense_replace=1,
        n_routed_experts=64,
        num_experts_per_tok=6,
        moe_intermediate_size=1408,
    ),
    "deepseek-ai/DeepSeek-V3": _deepseek_v3(heads=128, vocab=129280, experts=256),
    "moonshotai/Kimi-K2-Instruct": _deepseek_v3(
        heads=64, vocab=163840, experts=384, first_k_dense_replace=1, n_group=1, topk_group=1
    ),
    "openai/gpt-oss-20b": _config("gpt_oss", 24, 2880, 2880, 64, 8, 201088, num_local_experts=32, **_MXFP4),
    "openai/gpt-oss-120b": _config("gpt_oss", 36, 2880, 2880, 64, 8, 201088, num_local_experts=128, **_MXFP4),
    "openai-community/gpt2-xl": _gpt2("gpt2", layers=48, hidden=1600, heads=25, vocab=50257, positions=1024),
    "bigcode/gpt_bigcode-santacoder": _gpt2(
        "gpt_bigcode", layers=24, hidden=2048, heads=16, vocab=49280, positions=2048
    ),
    "EleutherAI/pythia-160m": _config("gpt_neox", 12, 768, 3072, 12, 12, 50304, **_FP16),
    "facebook/opt-125m": _config(
        "opt", 12, 768, 3072, 12, 12, 50272, ffn_dim=3072, max_position_embeddings=2048, **_FP16
    ),
}

# `max_position_embeddings`, by how a name begins after its publisher. The longest match counts, and where the
# variants of a model differ, this is the most.
_POSITIONS = {
    2048: ("TinyLlama", "pythia"),
    4096: ("Llama-2", "Phi-3-mini-4k", "Yi", "OLMo-2"),
    8192: ("Meta-Llama-3", "gemma-2", "SmolLM2"),
    16384: ("phi-4", "deepseek-coder"),
    32768: ("Mistral-7B", "Mixtral", "Qwen2.5-0.5B", "Qwen2.5-3B", "gemma-3-1b"),
    40960: ("Qwen3",),
    65536: ("Olmo-3",),
    131072: ("Llama-3.", "Qwen2.5", "gemma-3", "Phi-3-mini-128k", "Phi-4-mini", "Kimi", "gpt-oss"),
    163840: ("DeepSeek-V",),
}
_POSITIONS_BY_START = {start: positions for positions, starts in _POSITIONS.items() for start in starts}


def _with_positions(name: str, config: dict[str, Any]) -> dict[str, Any]:
    starts = [start for start in _POSITIONS_BY_START if name.partition("/")[2].startswith(start)]
    if not starts:
        return config
    positions = {"max_position_embeddings": _POSITIONS_BY_START[max(starts, key=len)]}
    if "text_config" in config:
        return config | {"text_config": config["text_config"] | positions}
    return config | positions


CATALOGUE: dict[str, dict[str, Any]] = {
    **{name: _with_positions(name, config) for name, config in _WITH_A_FORMULA.items()},
    **json.loads(Path(__file__).with_name("traced_models.json").read_bytes()),
}


def _stem(name: str) -> str:
    """A name without its publisher, and without the words that only tell variants of one shape apart."""
    return re.sub(
        r"^meta-|-(instruct|thinking|chat|it|pt|base|hf|bf16)(?=-|$)", "", name.lower().rpartition("/")[2]
    )


def catalogue_name(name: str) -> str | None:
    """The entry that a name means. The publisher may be left out; another publisher's copy is not ours."""
    publisher = name.lower().rpartition("/")[0]
    stem = _stem(name)
    for entry in CATALOGUE:
        if publisher in ("", entry.lower().partition("/")[0]) and _stem(entry) == stem:
            return entry
    return None
