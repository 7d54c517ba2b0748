"""What one rank observed, written where the launcher collects it. Nothing here is copied from the plan."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ckptlaunch.job.writing import write_atomically
from ckptlaunch.runtime import observe
from ckptlaunch.runtime.checkpointing import is_checkpointed


class Recorder:
    def __init__(self, folder: Path, number: int) -> None:
        self.path = folder / "ranks" / f"{number}.json"
        self.facts: dict[str, Any] = {"rank": number, "pid": os.getpid()}
        self.model: nn.Module | None = None
        self.checkpointed: Any = None  # what checkpoint_blocks returned
        self.micro_batch: int | None = None

    def started(self, accelerator: Any, model: nn.Module, trainer: Any) -> None:
        self.model = model
        self.facts |= {
            "strategy": observe.strategy_name(accelerator, model),
            "local_parameters": observe.local_parameters(model),
            "grad_accum": (accelerator if trainer is None else trainer.args).gradient_accumulation_steps,
        }
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()  # loading has a peak of its own
        self.write()

    def saw_batch(self, samples: int, batch: torch.Tensor) -> None:
        if samples > (self.micro_batch or 0):
            self.micro_batch = samples
            self.write()

    def write(self, **more: Any) -> None:
        self.facts |= more
        if self.model is not None:
            own = [
                m
                for m in self.model.modules()
                if vars(m).get("gradient_checkpointing") and not hasattr(m, "config")
            ]
            self.facts |= {
                "micro_batch": self.micro_batch,
                "checkpointed_blocks": sum(map(is_checkpointed, self.model.modules())) + len(own),
                "offloaded_bytes": self.checkpointed.offloaded_bytes if self.checkpointed else 0,
                "peak_allocated_bytes": torch.cuda.max_memory_allocated()
                if torch.cuda.is_available()
                else None,
            }
        self.path.parent.mkdir(exist_ok=True)
        write_atomically(self.path, json.dumps(self.facts))
