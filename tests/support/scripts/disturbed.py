"""The example Trainer script, which writes down its steps and can be disturbed in one of them.

OOM_AT: the last rank runs out of memory in that step, whenever its batch is larger than one.
PAUSE_AT: each of these steps waits until ckptlaunch has been asked to stop, so that a test can ask in time.
KILL_AFTER_REMOVING: the rank is killed as soon as the Trainer has removed the checkpoint of that name.
FULL_AT: the last rank's disk is full from that step on, so that it can write no file of tensors.
FILL_AT: in that step, a file takes all but 50 kB of the small disk that holds `out`.
UNUSED_UNTIL: the final norm has no gradient before that step.
STAGES: the script trains this many times over.
"""

import os
import resource
import runpy
import shutil
import signal
import time
from pathlib import Path

import torch
from accelerate import Accelerator
from transformers import Trainer

# A training step of the script's own would keep the plan from splitting its batch.
train, backward, rmtree = Trainer.train, Accelerator.backward, shutil.rmtree
trainers = []


def remembered_train(trainer, *more):
    trainers.append(trainer)
    for _ in range(int(os.environ.get("STAGES", "1")) - 1):
        train(trainer, *more)
        trainer.optimizer = trainer.lr_scheduler = None
    return train(trainer, *more)


def fatal_rmtree(path, **options):
    rmtree(path, **options)
    if Path(path).name == os.environ["KILL_AFTER_REMOVING"]:
        os.kill(os.getpid(), signal.SIGKILL)


def fill_the_disk():
    assert shutil.disk_usage("out").total < 2**26
    Path("out", "filler").write_bytes(bytes(shutil.disk_usage("out").free - 50_000))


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
    if str(step) == os.environ.get("FULL_AT") and accelerator.is_last_process:
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
    if str(step) == os.environ.get("FILL_AT"):
        fill_the_disk()
    backward(accelerator, loss, **options)
    if step < int(os.environ.get("UNUSED_UNTIL", "0")):
        trainers[-1].model.model.norm.weight.grad = None
    if accelerator.is_main_process and accelerator.sync_gradients:
        with Path("steps.txt").open("a") as steps:
            print(step, file=steps)


Trainer.train = remembered_train
Accelerator.backward = disturbed_backward
if "KILL_AFTER_REMOVING" in os.environ:
    shutil.rmtree = fatal_rmtree
runpy.run_path(str(Path(__file__).parents[3] / "examples" / "train.py"), run_name="__main__")
