"""A stock Trainer script with a surprise that reading it does not show. SURPRISE names it."""

import os

import torch
from transformers import Trainer

from tests.support import habits

surprise = os.environ["SURPRISE"]
data = habits.samples(16, longest=8)
settings = {}
more = {}
if surprise == "long sample":
    settings = {"save_strategy": "steps"}
    data[11] = {"input_ids": [5] * 256}
if surprise == "long sample in a stream":

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self, data=data):
            return iter([*data[:8], *[{"input_ids": [5] * 256}] * 8])

    data = Stream()
if surprise == "own loss":
    settings = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
    more = {"compute_loss_func": lambda outputs, labels, **_: outputs.logits.square().mean()}
if surprise == "metrics":
    settings = {"gradient_checkpointing": True}
    more = {"compute_metrics": lambda _: {}, "eval_dataset": data}
if surprise == "precision":
    settings = {"bf16": True}
if surprise in ("evaluation", "best model"):
    metric = "loss" if surprise == "best model" else None
    settings = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": metric}
    more = {"eval_dataset": data}
if surprise == "cpu":
    settings = {"use_cpu": True}
trainer = habits.trainer(Trainer, args=habits.arguments(**settings), data=data, **more)
trainer.train()
