"""The Trainer of IBM's published Mistral-7B runs, with every setting written here. The model is in ./model."""

import os

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

model = AutoModelForCausalLM.from_pretrained(
    "model", dtype=torch.bfloat16, attn_implementation="flash_attention_2"
)
rows = torch.randint(32000, (16, 4096))
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=4 // int(os.environ.get("WORLD_SIZE", 1)),
    gradient_checkpointing=True,
    gradient_checkpointing_kwargs={"use_reentrant": True},
    optim="adamw_torch",
)
Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows]).train()
