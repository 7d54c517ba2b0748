"""What one rank observed, written where the launcher collects it. Nothing here is copied from the plan."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ckptlaunch.common import patching
from ckptlaunch.common.run_folder import RunFolder, write_json
from ckptlaunch.runtime import observe
from ckptlaunch.runtime.checkpointing import is_checkpointed
from ckptlaunch.runtime.steps import PeakMeter, Steps

_SECONDS_BETWEEN_WRITES = 30  # a rank that is killed leaves figures no older than this


class Recorder:
    def __init__(self, folder: Path, number: int) -> None:
        self.folder = RunFolder(folder)
        self.facts: dict[str, Any] = {"rank": number}
        self.model: nn.Module | None = None
        self.checkpointed: Any = None  # what checkpoint_blocks returned
        self.micro_batch: int | None = None
        self.phase, self.steps = "load", Steps(None)
        self._written = 0.0

    def started(self, accelerator: Any, model: nn.Module, trainer: Any) -> None:
        self.model, self.phase = model, "training"
        self.facts |= {
            "strategy": observe.strategy_name(accelerator, model),
            "local_parameters": observe.local_parameters(model),
            "grad_accum": (accelerator if trainer is None else trainer.args).gradient_accumulation_steps,
        }
        if accelerator.device.type == "cuda":
            self.steps.meter = PeakMeter()
        self.write()

    def watch_updates(self) -> None:
        @patching.around(
            "accelerate.optimizer:AcceleratedOptimizer.step",
            "accelerate.utils.deepspeed:DeepSpeedOptimizerWrapper.step",
        )
        def step(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(optimizer, *args, **kwargs)
            if optimizer.gradient_state.sync_gradients:
                self.steps.update()
                if self.steps.count <= 2 or time.monotonic() - self._written > _SECONDS_BETWEEN_WRITES:
                    self.write()
            return result

    def saw_batch(self, samples: int, batch: torch.Tensor) -> None:
        tokens = not batch.is_floating_point()
        self.phase = "training"
        self.steps.forward(batch.numel() * tokens, batch.shape[1] * tokens)
        if samples > (self.micro_batch or 0):
            self.micro_batch = samples
            self.write()

    @contextlib.contextmanager
    def pause(self, phase: str) -> Iterator[None]:
        """After an error the phase stays, to say where it happened."""
        before, self.phase = self.phase, phase
        yield
        self.phase = before
        self.steps.interrupt()

    def write(self, **more: Any) -> None:
        self.facts |= more | {"phase": self.phase}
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
                "peak_allocated_bytes": self.steps.peak,
                "steps": self.steps.count,
                "tokens_per_second": self.steps.tokens_per_second,
                "longest_sequence": self.steps.longest or None,
            }
        write_json(self.folder.rank_file(self.facts["rank"]), self.facts)
        self._written = time.monotonic()
