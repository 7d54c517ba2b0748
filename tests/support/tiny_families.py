"""Small models of current families, made by shrinking the catalogue's configs."""

import copy
import json

from ckptlaunch.models.catalogue import CATALOGUE, catalogue_name

VOCAB = 512
IMAGE_TOKEN, VIDEO_TOKEN, VISION_START, VISION_END = range(VOCAB - 4, VOCAB)

_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_hidden_layers": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_QWEN_TOKENS = {
    "image_token_id": IMAGE_TOKEN,
    "video_token_id": VIDEO_TOKEN,
    "vision_start_token_id": VISION_START,
    "vision_end_token_id": VISION_END,
}
_QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_heads": 2,
    "out_hidden_size": 64,
    "num_position_embeddings": 64,
}


def changed(name, top=None, text=None, vision=None):
    """A catalogue model's config with other values. `text` goes to the decoder's config, wherever that is."""
    config = copy.deepcopy(CATALOGUE[catalogue_name(name)]) | (top or {})
    config.pop("quantization_config", None)
    config.get("text_config", config).update(text or {})
    if vision:
        config["vision_config"].update(vision)
    return config


def _rotary(*sections, share):
    return {
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000,
            "mrope_interleaved": True,
            "mrope_section": list(sections),
            "partial_rotary_factor": share,
        }
    }


TINY = {
    "qwen3_5": changed(
        "Qwen3.5-9B",
        top=_QWEN_TOKENS,
        text=_SIZES
        | _rotary(2, 1, 1, share=0.25)
        | {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        },
        vision=_QWEN_TOWER,
    ),
    "gemma4": changed(
        "gemma-4-E2B-it",
        top={"audio_config": None, "image_token_id": IMAGE_TOKEN},
        text=_SIZES
        | {
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "global_head_dim": 64,
            "sliding_window": 16,
            "hidden_size_per_layer_input": 16,
            "vocab_size_per_layer_input": VOCAB,
        },
        vision={
            "num_hidden_layers": 2,
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "position_embedding_size": 64,
        },
    ),
    "glm4_moe": changed(
        "GLM-4.5-Air",
        text=_SIZES | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    ),
    "gpt_oss": changed(
        "gpt-oss-20b",
        top={"architectures": ["GptOssForCausalLM"]},
        text=_SIZES | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 16},
    ),
    "qwen3_vl": changed(
        "Qwen3-VL-8B",
        top=_QWEN_TOKENS,
        text=_SIZES | _rotary(6, 5, 5, share=1.0) | {"rope_scaling": None},
        vision=_QWEN_TOWER | {"deepstack_visual_indexes": [0]},
    ),
}


def shrunk(name, layers=4):
    """A catalogue model at its true widths, with a few layers of each kind, and two in its tower."""
    config = changed(name)
    text = config.get("text_config", config)
    text["num_hidden_layers"] = layers
    if config["model_type"] == "gemma4":
        text["layer_types"] = ["sliding_attention", "full_attention"] * (layers // 2)
        text["num_kv_shared_layers"] = min(text.get("num_kv_shared_layers", 0), 2)
    elif "layer_types" in text:
        text["layer_types"] = list(dict.fromkeys(text["layer_types"])) * (layers // 2)
    elif "hybrid_override_pattern" in text:
        text["hybrid_override_pattern"] = "ME*E"
    if "ple_layer_ids" in text:
        text["ple_layer_ids"] = [1]  # which must be a linear-attention layer
    if tower := config.get("vision_config"):
        tower["depth" if "depth" in tower else "num_hidden_layers"] = 2
        tower |= {key: [1] for key in ("deepstack_visual_indexes", "fullatt_block_indexes") if tower.get(key)}
    return config


def write_config(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_tiny_model(folder, family):
    """Saves one of `TINY` with seeded random weights in fp32."""
    import torch

    from ckptlaunch.weightless.fake import config_from, model_class

    config = config_from(copy.deepcopy(TINY[family]))
    torch.manual_seed(0)
    model_class(config)._from_config(config, dtype=torch.float32).save_pretrained(folder)
    return folder
