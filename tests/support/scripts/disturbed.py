"""The example Trainer script, which writes down its steps and can be disturbed in one of them.

OOM_AT: the last rank runs out of memory in that step, whenever its batch is larger than one.
PAUSE_AT: each of these steps waits until ckptlaunch has been asked to stop, so that a test can ask in time.
"""

import os
import runpy
import time
from pathlib import Path

import torch
from accelerate import Accelerator
from transformers import Trainer

# A training step of the script's own would keep the plan from splitting its batch.
train, backward = Trainer.train, Accelerator.backward
trainers = []


def remembered_train(trainer, *more):
    trainers.append(trainer)
    return train(trainer, *more)


def disturbed_backward(accelerator, loss, **options):
    step = trainers[-1].state.global_step + 1
    batch = trainers[-1].args.per_device_train_batch_size
    if str(step) == os.environ.get("OOM_AT") and accelerator.is_last_process and batch > 1:
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1.96 GiB.")
    if str(step) in os.environ.get("PAUSE_AT", "").split(","):
        Path(f"paused-{step}").touch()
        deadline = time.monotonic() + 120
        while not any(Path().glob("**/ranks/stop")) and time.monotonic() < deadline:
            time.sleep(0.1)
    backward(accelerator, loss, **options)
    if accelerator.is_main_process and accelerator.sync_gradients:
        with Path("steps.txt").open("a") as steps:
            print(step, file=steps)


Trainer.train = remembered_train
Accelerator.backward = disturbed_backward
runpy.run_path(str(Path(__file__).parents[3] / "examples" / "train.py"), run_name="__main__")
