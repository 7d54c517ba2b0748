"""Loads a model, reports what each weight holds and in which file in memory it lies, and trains it."""

import hashlib
import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments


def file_in_memory(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, _, _, inode, *name = line.split()
        start, end = (int(address, 16) for address in span.split("-"))
        if start <= tensor.data_ptr() < end and "memfd" in "".join(name):
            return int(inode)
    return None


def described(tensor):
    content = tensor.data.cpu().contiguous().view(torch.uint8).numpy()
    digest = hashlib.sha256(content).hexdigest()
    return {
        "digest": digest,
        "bytes": tensor.nbytes,
        "file": file_in_memory(tensor),
        "on": tensor.device.type,
    }


arguments = TrainingArguments("out", max_steps=3, learning_rate=1e-3, logging_steps=1, save_strategy="no")
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
weights = {}
for name, weight in model.named_parameters():
    if "lora_" not in name:
        weights[name] = described(weight)
    if state := getattr(weight, "quant_state", None):
        weights[f"{name}.absmax"] = described(state.absmax)
del weight
Path(f"weights{arguments.process_index}.json").write_text(json.dumps(weights))
arguments.distributed_state.wait_for_everyone()

samples = [list(range(start, start + 16)) for start in range(24)]
trainer = Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids} for ids in samples])
trainer.train()
trainer.save_state()
Path(f"mapped{arguments.process_index}.txt").write_text(Path("/proc/self/maps").read_text())
