"""Which layers `lora_targets` names, by PEFT's rules."""

import re
from functools import lru_cache

from ckptlaunch.common.errors import InputError, shown
from ckptlaunch.common.time_limit import processor_time_limit
from ckptlaunch.job.choices import ALL_LINEAR, PEFT_DEFAULT_TARGETS

HEAD = "lm_head"

# What PEFT adapts when it is given no targets, and the model types for which it does so.
_DEFAULTS_AND_THEIR_MODELS = {
    "q_proj v_proj": (
        "bart gemma gemma2 gemma3_text gpt_neo gptj llama llama4 mistral mixtral opt qwen2 qwen3 stablelm"
    ),
    "q_proj v_proj fc1 fc2": "phi",
    "q_proj k_proj v_proj o_proj": "nemotron_h",
    r".*language_model\..*\.(q_proj|v_proj)": "gemma4",
    "query_key_value": "bloom chatglm falcon gpt_neox RefinedWeb RefinedWebModel",
    "c_attn": "gpt2 gpt_bigcode",
    "c_attn c_proj": "btlm",
    "qkv_proj": "codegen",
    "Wqkv": "mpt",
    "q v": "mt5 t5",
    "q v q_proj v_proj": "blip-2",
    "query value": "bert electra layoutlm roberta xlm-roberta",
    "query_proj value_proj": "deberta-v2",
    "in_proj": "deberta",
    "key value receptance output": "rwkv",
    "r_proj k_proj v_proj o_proj key value": "rwkv7",
}
PEFT_DEFAULTS = {
    model_type: tuple(targets.split())
    for targets, model_types in _DEFAULTS_AND_THEIR_MODELS.items()
    for model_type in model_types.split()
}
# For any other model type the tested PEFT asks for targets. A release that knows the type most likely
# takes its queries and values, under one of these names.
_QUERIES_AND_VALUES = (
    "q_proj",
    "v_proj",
    "c_attn",
    "query_key_value",
    "qkv_proj",
    "q",
    "v",
    "query",
    "value",
)

# Where models keep their blocks, for a pattern to be matched against.
_STACKS = (
    "model.layers",
    "model.language_model.layers",
    "model.decoder.layers",
    "transformer.h",
    "gpt_neox.layers",
)
_INDICES_TRIED = 128
_SECONDS_FOR_A_LAYER = 0.2


@lru_cache(maxsize=8192)
def is_target(targets: tuple[str, ...], model_type: str, name: str, path: str = "") -> bool:
    """Whether a linear layer gets an adapter in any block. It is then counted as getting one in all."""
    if targets == ALL_LINEAR:
        return name != HEAD
    if targets == PEFT_DEFAULT_TARGETS:
        targets = PEFT_DEFAULTS.get(model_type, _QUERIES_AND_VALUES)
    paths = _paths(name, path, with_every_number=any(re.search(r"\d", target) for target in targets))
    if is_pattern(targets):
        return _matches(targets[0], paths)
    endings = tuple(f".{target}" for target in targets)
    return any(f".{each}".endswith(endings) for each in paths)


def is_pattern(targets: tuple[str, ...]) -> bool:
    is_a_word = targets in (ALL_LINEAR, PEFT_DEFAULT_TARGETS)
    return len(targets) == 1 and not is_a_word and not re.fullmatch(r"[\w.]+", targets[0])


def _matches(pattern: str, paths: list[str]) -> bool:
    try:
        matches = map(re.compile(pattern).fullmatch, paths)
        with processor_time_limit(_SECONDS_FOR_A_LAYER):
            return any(matches)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"lora_targets: {shown(pattern)} is not a valid pattern: {error}. Fix it.") from None
    except TimeoutError:
        raise InputError(
            f"lora_targets: the pattern {shown(pattern)} backtracks for too long on a layer's name, as it would "
            "in PEFT. Take out its nested or repeated wildcards, or list the layers."
        ) from None


def _paths(name: str, path: str, *, with_every_number: bool) -> list[str]:
    if name == HEAD:
        return [name]
    if path and "{}" not in path:
        return [path]
    # Targets with no digit in them can tell two indices apart only by their length.
    indices = range(_INDICES_TRIED) if with_every_number else (0, 10, 100)
    templates = [path] if path else [f"{stack}.{{}}.{name}" for stack in _STACKS]
    return [template.replace("{}", str(index)) for template in templates for index in indices]
