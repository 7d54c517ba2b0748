"""The example Trainer script, which writes down its steps and can be disturbed in one of them.

OOM_AT: the last rank runs out of memory in that step, whenever its batch is larger than one.
PAUSE_AT: each of these steps waits until ckptlaunch has been asked to stop, so that a test can ask in time.
"""

import os
import runpy
import time
from pathlib import Path

import torch
from transformers import Trainer

training_step = Trainer.training_step


def disturbed_step(trainer, model, inputs, *more):
    step, accelerator = trainer.state.global_step + 1, trainer.accelerator
    if str(step) == os.environ.get("OOM_AT") and accelerator.is_last_process and len(inputs["input_ids"]) > 1:
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1.96 GiB.")
    if str(step) in os.environ.get("PAUSE_AT", "").split(","):
        Path(f"paused-{step}").touch()
        deadline = time.monotonic() + 120
        while not any(Path().glob("**/ranks/stop")) and time.monotonic() < deadline:
            time.sleep(0.1)
    loss = training_step(trainer, model, inputs, *more)
    if accelerator.is_main_process and accelerator.sync_gradients:
        with Path("steps.txt").open("a") as steps:
            print(step, file=steps)
    return loss


Trainer.training_step = disturbed_step
runpy.run_path(str(Path(__file__).parents[3] / "examples" / "train.py"), run_name="__main__")
