"""What one rank observed, written where the launcher collects it. Nothing here is copied from the plan."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ckptlaunch.common import patching
from ckptlaunch.common.own_files import write_json
from ckptlaunch.common.run_folder import RunFolder
from ckptlaunch.job.strategies import Strategy
from ckptlaunch.runtime import observe
from ckptlaunch.runtime.checkpointing import is_checkpointed
from ckptlaunch.runtime.compiling import count_compiled
from ckptlaunch.runtime.pieces.tiled_mlp import tiles_in_use
from ckptlaunch.runtime.steps import PeakMeter, Steps

_SECONDS_BETWEEN_WRITES = 30  # a rank that is killed leaves figures no older than this


class Recorder:
    """Gathers facts as the script runs, and keeps them in the file of rank `number`."""

    def __init__(self, folder: Path, number: int) -> None:
        self.folder = RunFolder(folder)
        self.facts: dict[str, Any] = {"rank": number, "chunked_loss": False}
        self.model: nn.Module | None = None
        self.checkpointed: Any = None  # what checkpoint_blocks returned
        self.micro_batch: int | None = None
        self.backward_passes = 0
        self.phase = "load"
        self.steps = Steps(meter=None)
        self._written_at = 0.0
        self._ranks = 1  # that have samples of their own
        self._context = 1
        self._trainer: Any = None
        self._process = os.getpid()

    @property
    def is_in_the_rank(self) -> bool:
        """False in a process that the script has forked, which inherits this object and the frames around it."""
        return os.getpid() == self._process

    def started(self, accelerator: Any, model: nn.Module, trainer: Any) -> None:
        """Notes how the model has been prepared for training."""
        self.model = model
        self.phase = "training"
        self.micro_batch = None
        self._context = observe.context_ranks(accelerator)
        self._ranks = accelerator.num_processes // self._context
        self._trainer = trainer
        settings = accelerator if trainer is None else trainer.args
        self.facts |= {
            "strategy": observe.strategy_in_force(accelerator, model).name,
            "mixed_precision": accelerator.mixed_precision,
            "local_parameters": observe.local_parameters(model),
            "trained_dtype": observe.trained_dtype(model),
            "context_parallel": self._context,
            "grad_accum": settings.gradient_accumulation_steps,
        }
        if accelerator.device.type == "cuda" and self.steps.meter is None:
            self.steps.meter = PeakMeter()
        self.write()

    def started_by_itself(self, model: nn.Module, strategy: Strategy, precision: str) -> None:
        """Notes the model of a script that trains through no Accelerator, at its first forward pass."""
        self.model = model
        self._ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        on_gpu = torch.cuda.is_initialized()
        self.facts |= {
            "device": "cuda" if on_gpu else "cpu",
            "strategy": strategy.name,
            "mixed_precision": precision,
            "local_parameters": observe.local_parameters(model),
            "grad_accum": 1,  # until its first update shows how many passes that takes
        }
        if on_gpu:
            self.steps.meter = PeakMeter()

    def watch_updates(self) -> None:
        """Counts a step at each of the optimizer's updates, and the backward passes."""

        @patching.around("accelerate:Accelerator.backward")
        def backward(original: Any, *args: Any, **kwargs: Any) -> Any:
            self.backward_passes += 1
            return original(*args, **kwargs)

        @patching.around(
            "accelerate.optimizer:AcceleratedOptimizer.step",
            "accelerate.utils.deepspeed:DeepSpeedOptimizerWrapper.step",
        )
        def step(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(optimizer, *args, **kwargs)
            if optimizer.gradient_state.sync_gradients:
                self.updated()
            return result

    def updated(self) -> None:
        self.steps.update()
        if self.steps.count <= 2 or time.monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES:
            self.write()

    def saw_batch(self, samples: int, batch: torch.Tensor) -> None:
        self.phase = "training"
        if self._trainer is not None:  # a callback may have changed it
            self.facts["grad_accum"] = self._trainer.args.gradient_accumulation_steps
        if batch.is_floating_point():  # it holds no token ids
            self.steps.forward(tokens=0, length=0)
        else:
            self.steps.forward(tokens=batch.numel(), length=batch.shape[1] * self._context)
        if self.micro_batch is None and self.model is not None:
            self.facts["kernels"] = observe.kernels_in_use(self.model)
        if samples > (self.micro_batch or 0):
            self.micro_batch = samples
            self.write()

    @contextlib.contextmanager
    def pause(self, phase: str) -> Iterator[None]:
        """Marks a block as a phase other than training. After an error the phase stays, to say where it happened."""
        before = self.phase
        self.phase = phase
        yield
        self.phase = before
        self.steps.interrupt()

    @contextlib.contextmanager
    def within_a_step(self, phase: str) -> Iterator[None]:
        """Likewise for a phase that is part of a step's time. Within an evaluation it counts as that."""
        before = self.phase
        if before != "evaluation":
            self.phase = phase
        yield
        self.phase = before

    def write(self, **more: Any) -> None:
        """Adds facts to those so far, and writes them all."""
        if not self.is_in_the_rank:
            return
        self.facts |= more | {"phase": self.phase}
        if self.model is not None:
            self.facts |= {
                "micro_batch": self.micro_batch,
                "global_batch": self.micro_batch
                and self.micro_batch * self.facts["grad_accum"] * self._ranks,
                "checkpointed_blocks": _count_checkpointed(self.model),
                "compiled_blocks": count_compiled(self.model),
                "mlp_tiles": tiles_in_use(self.model),
                "offloaded_bytes": self.checkpointed.offloaded_bytes if self.checkpointed else 0,
                "peak_allocated_bytes": self.steps.peak,
                "steps": self.steps.count,
                "tokens_per_second": self.steps.tokens_per_second,
                "longest_sequence": self.steps.longest or None,
            }
        write_json(self.folder.rank_file(self.facts["rank"]), self.facts)
        self._written_at = time.monotonic()


def _count_checkpointed(model: nn.Module) -> int:
    """Counts the blocks that are checkpointed, by ckptlaunch or by transformers."""
    ours = [module for module in model.modules() if is_checkpointed(module)]
    # transformers sets its switch on each block, and also on the whole model, which has a config.
    switched_on = [module for module in model.modules() if vars(module).get("gradient_checkpointing")]
    stock = [module for module in switched_on if not hasattr(module, "config")]
    return len(ours) + len(stock)
