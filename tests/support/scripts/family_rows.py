"""Trains a model of any family on rows of tokens, so that plain Python can be its reference.

MODE is full or lora. IMAGES is none, all, or some for an image in every other row. Images are Qwen3-VL's.
"""

import json
import os
import random
import sys
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import HfArgumentParser, Trainer, TrainingArguments, set_seed

_, _, folder, *words = sys.argv
(arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(words)
(architecture,) = json.loads(Path(folder, "config.json").read_text())["architectures"]
model = getattr(transformers, architecture).from_pretrained(folder)
config = model.config
if os.environ["MODE"] == "lora":
    set_seed(0)
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))


def sample(number):
    draw = random.Random(number)
    tokens = [draw.randrange(3, 400) for _ in range(24)]
    if os.environ["IMAGES"] == "none" or (os.environ["IMAGES"] == "some" and number % 2):
        return {"input_ids": tokens, "labels": tokens}
    image = [config.vision_start_token_id, *[config.image_token_id] * 4, config.vision_end_token_id]
    tower = config.vision_config
    patch = tower.in_channels * tower.temporal_patch_size * tower.patch_size**2
    return {
        "input_ids": image + tokens[6:],
        "labels": [-100] * 6 + tokens[6:],
        "mm_token_type_ids": [0, 1, 1, 1, 1] + [0] * 19,
        "pixel_values": torch.randn(16, patch, generator=torch.Generator().manual_seed(number)),
        "image_grid_thw": [1, 4, 4],
    }


def collate(rows):
    batch = {name: torch.stack([torch.as_tensor(row[name]) for row in rows]) for name in rows[0]}
    if "pixel_values" in batch:
        batch["pixel_values"] = batch["pixel_values"].flatten(0, 1)
    return batch


arguments.remove_unused_columns = False
trainer = Trainer(model, arguments, collate, [sample(number) for number in range(12)])
trainer.train()
trainer.save_model()
trainer.save_state()
