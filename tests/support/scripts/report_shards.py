"""Runs a Trainer script, and writes down what each rank holds when its training ends."""

import os
import runpy
import sys
from pathlib import Path

from transformers import Trainer

train = Trainer.train


def train_and_report(trainer):
    train(trainer)
    shards = [getattr(p, "ds_tensor", getattr(p, "_local_tensor", p)) for p in trainer.model.parameters()]
    checkpointed = sum(layer.gradient_checkpointing for layer in trainer.model.model.layers)
    Path(f"shard-{os.environ['RANK']}").write_text(
        f"{sum(s.numel() for s in shards)} parameters, {checkpointed} checkpointed"
    )


Trainer.train = train_and_report
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
