"""Trains a tiny model for one step and saves it."""

import sys

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

args = TrainingArguments("out", max_steps=1, save_strategy="no", dataloader_pin_memory=False)
samples = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 16
trainer = Trainer(AutoModelForCausalLM.from_pretrained(sys.argv[1]), args, train_dataset=samples)
trainer.train()
trainer.save_model()
trainer.accelerator.end_training()
