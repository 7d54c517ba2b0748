"""Seeded draws of small models and pinned jobs."""

import json
import random

_WINDOW = {"sliding_window": 96}
_EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 8}
_DEEPSEEK = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "first_k_dense_replace": 1,
    "n_group": 2,
    "topk_group": 1,
}
# What each family's config needs beside the usual keys.
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "gemma": {},
    "phi": {},
    "phi3": {},
    "granite": {},
    "olmo": {},
    "olmo2": {},
    "gpt_neox": {},
    "opt": {},
    "mistral": _WINDOW,
    "gemma2": _WINDOW,
    "gemma3_text": _WINDOW,
    "olmo3": _WINDOW,
    "gpt2": {},
    "gpt_bigcode": {},
    "mixtral": _EXPERTS,
    "qwen3_moe": _EXPERTS,
    "gpt_oss": _EXPERTS,
    "deepseek_v2": _DEEPSEEK | {"q_lora_rank": None},
    "deepseek_v3": _DEEPSEEK,
}


def draw_config(rng, family, scale):
    """Draws a small config of a family. `scale` 1 is small enough for real CPU tensors."""
    heads, head_dim = rng.choice([4, 8]), 32 * min(scale, 4)
    hidden, layers, vocab = heads * head_dim, rng.choice([3, 4]), rng.choice([512, 2048, 8192]) * scale
    width = hidden * rng.choice([3, 4])
    config = {
        "model_type": family,
        "vocab_size": vocab,
        "tie_word_embeddings": rng.random() < 0.5,
        "pad_token_id": None,
    }
    if family in ("gpt2", "gpt_bigcode"):
        return config | {
            "n_embd": hidden,
            "n_head": heads,
            "n_layer": layers,
            "n_inner": width,
            "n_positions": 2048,
        }
    config |= {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_hidden_layers": layers,
        "intermediate_size": width,
    }
    if family == "opt":
        return config | {"ffn_dim": width, "word_embed_proj_dim": hidden, "max_position_embeddings": 2048}
    if family.startswith("deepseek"):
        latent = {"kv_lora_rank": hidden // 4, "q_lora_rank": hidden // 2, "num_key_value_heads": heads}
        config |= latent | {
            "qk_nope_head_dim": head_dim,
            "qk_rope_head_dim": head_dim // 2,
            "v_head_dim": head_dim,
        }
    elif family != "gpt_neox":
        config |= {"num_key_value_heads": rng.choice([2, heads]), "head_dim": head_dim}
    return config | {"moe_intermediate_size": hidden // 2} | FAMILIES[family]


def draw_job(rng, folder, family, strategy, real, **pins):
    path = folder / f"{family}-{rng.getrandbits(32):08x}.json"
    path.write_text(json.dumps(draw_config(rng, family, 1 if real else 4)))
    dtype, mixed = rng.choice([("bf16", "no"), ("bf16", "bf16"), ("fp32", "bf16"), ("fp32", "no")])
    ranks = 2 if real else 4
    job = {
        "model": str(path),
        "mode": rng.choice(["full", "lora"]),
        "gpu_type": "a100-80gb",
        "kernels": "none",  # the hub's need a GPU
        "gpus": 1 if strategy == "single" else ranks,
        "strategy": strategy,
        "seq_len": rng.choice([64, 128] if real else [64, 512, 1024]),
        "micro_batch": rng.choice([1, 2] if real else [1, 2, 4]),
        "grad_accum": rng.choice([1, 1, 2]),
        "activation_checkpointing": rng.choice(["none", "full", 2]),
        "offload": [],
        "dtype": dtype,
        "mixed_precision": mixed,
        "optimizer": rng.choice(["adamw_torch", "adamw_torch_fused", "sgd"]),
        "attention": "eager" if family == "gpt_oss" else rng.choice(["sdpa", "sdpa", "eager", "flash"]),
        "padded": rng.random() < 0.3,
        "lora_dropout": rng.choice([0, 0.1]),
        "sync_each_batch": rng.random() < 0.5,
        "ddp_bucket_view": rng.random() < 0.5,
    } | pins
    if family.startswith(("mixtral", "qwen3_moe", "deepseek")):
        job["lora_dropout"] = 0  # PEFT has none for fused experts
    if strategy.startswith("zero") and job["dtype"] == "bf16":
        # The planner never pairs ZeRO with 16-bit weights and no mixed precision.
        job["mixed_precision"] = "bf16"
    if job["attention"] == "flash" and (job["dtype"], job["mixed_precision"]) == ("fp32", "no"):
        job["attention"] = "sdpa"  # flash has no fp32 kernel
    return job


def draw_jobs(seed, folder, families, strategies, real=False, **pins):
    rng = random.Random(seed)
    return [
        draw_job(rng, folder, family, strategies[n % len(strategies)], real, **pins)
        for n, family in enumerate(families)
    ]
