"""Tiny models, data and command lines for TRL's own scripts that generate or use a reference."""

import importlib.util
import json
import random
from pathlib import Path

import pytest

SCRIPT_OF_TASK = {"grpo": "grpo", "rloo": "rloo", "kto": "kto", "dpo": "dpo", "distill": "distillation"}
_SPECIAL = ["<pad>", "<eos>", "<unk>"]
_REWARDS = """
def variety(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]
"""


def make_models(folder, vocab=256, hidden=64, layers=2):
    """A `policy`, a deeper `teacher` and a `scorer`, with a tokenizer that has a word for every id."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import (
        LlamaConfig,
        LlamaForCausalLM,
        LlamaForSequenceClassification,
        PreTrainedTokenizerFast,
    )

    names = [*_SPECIAL, *(f"w{number}" for number in range(len(_SPECIAL), vocab))]
    words = Tokenizer(
        models.WordLevel({name: number for number, name in enumerate(names)}, unk_token="<unk>")
    )
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>"
    )
    torch.manual_seed(0)
    for name, kind, depth in (
        ("policy", LlamaForCausalLM, layers),
        ("teacher", LlamaForCausalLM, layers + 1),
        ("scorer", LlamaForSequenceClassification, layers),
    ):
        config = LlamaConfig(
            vocab_size=vocab,
            hidden_size=hidden,
            intermediate_size=3 * hidden,
            num_hidden_layers=depth,
            num_attention_heads=4,
            num_key_value_heads=2,
            pad_token_id=0,
            eos_token_id=1,
            bos_token_id=None,
            **({"num_labels": 1} if name == "scorer" else {}),
        )
        kind(config).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return folder


def write_data(folder, task, prompt_lengths, completion=8, rows=32):
    """`data`, whose prompts take these lengths in turn, and `rewards.py`. A pair has one token left for its end."""
    rng = random.Random(0)

    def text(length):
        return "".join(f"w{rng.randrange(3, 200)} " for _ in range(length))

    def sample(row):
        prompt = {"prompt": text(prompt_lengths[row % len(prompt_lengths)])}
        if task == "kto":
            return prompt | {"completion": text(completion - 1), "label": row % 3 == 0}
        return prompt | (
            {"chosen": text(completion - 1), "rejected": text(completion - 2)} if task == "dpo" else {}
        )

    (folder / "data").mkdir(parents=True)
    (folder / "data" / "train.jsonl").write_text(
        "".join(json.dumps(sample(row)) + "\n" for row in range(rows))
    )
    (folder / "rewards.py").write_text(_REWARDS)


def script_file(task):
    found = Path(importlib.util.find_spec("trl").origin).with_name("scripts") / f"{SCRIPT_OF_TASK[task]}.py"
    if not found.exists():
        pytest.skip(f"this TRL release has no script for {task}")
    return found


def arguments(task, models, **more):
    """The script's flags. `more` adds to them, or replaces some."""
    settings = {
        "model_name_or_path": models / "policy",
        "dataset_name": "data",
        "output_dir": "out",
        "max_steps": 2,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "bf16": False,
    }
    if task in ("grpo", "rloo"):
        settings["reward_funcs"] = "rewards.variety"
    if task == "distill":
        settings["teacher_model_name_or_path"] = models / "teacher"
    return [word for name, value in (settings | more).items() for word in (f"--{name}", str(value))]
