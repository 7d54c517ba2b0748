"""The training that every trial and the plain process share. Like a user's script, it knows nothing of sharding."""

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import TrainerCallback

from ckptlaunch.common.writing import write_report
from ckptlaunch.selftest.task_files import OUTPUT, report_of_rank

_STEPS_AN_EPOCH = 4  # so the checkpoint falls inside one epoch, and the run ends in another
_WORDS = 32
_NOT_A_LABEL = -100

Task = dict[str, Any]
Sample = dict[str, list[int]]


def training_arguments(task: Task) -> dict[str, Any]:
    return {
        "output_dir": str(OUTPUT),
        "max_steps": task["steps"],
        "save_steps": task["saved_at"],
        "logging_steps": 1,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-2,  # with the usual one, Adam turns rounding noise into whole steps
        "bf16": task["precision"] == "bf16",
        "fp16": task["precision"] == "fp16",
        "report_to": "none",
        "disable_tqdm": True,
    }


def samples(task: Task) -> list[Sample]:
    """Their lengths differ, so that the loss is right only if the tokens of all passes and ranks are counted."""
    draw = random.Random(0)
    longest = task["seq_len"]
    lengths = [draw.randint(longest // 4, longest) for _ in range(_STEPS_AN_EPOCH * task["global_batch"])]
    return [{"input_ids": draw.choices(range(1, _WORDS), k=length)} for length in lengths]


def pad(batch: list[Sample]) -> dict[str, torch.Tensor]:
    rows = [torch.tensor(sample["input_ids"]) for sample in batch]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {
        "input_ids": ids,
        "attention_mask": (ids != 0).long(),
        "labels": ids.masked_fill(ids == 0, _NOT_A_LABEL),
    }


class _Watcher(TrainerCallback):  # type: ignore[misc]
    """Notes the first step and the peak of the later ones, and stops training after `last_step`."""

    def __init__(self, last_step: int) -> None:
        self.last_step = last_step
        self.first_step: int | None = None
        self.peak = 0

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.first_step = self.first_step or state.global_step + 1
        if args.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.device.type == "cuda" and state.global_step != self.first_step:
            self.peak = max(self.peak, torch.cuda.max_memory_allocated())
        if state.global_step == self.last_step:
            control.should_training_stop = True


def _watch_optimizers() -> set[str]:
    """Returns a set that gains the kind of device on which each weight is updated."""
    kinds: set[str] = set()

    def note(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        kinds.update(weight.device.type for group in optimizer.param_groups for weight in group["params"])

    register_optimizer_step_pre_hook(note)
    return kinds


def run_trial(task: Task, make_trainer: Callable[[], Any]) -> None:
    """Trains up to the checkpoint, and then a fresh model from there. The task may ask for only one of the two."""
    stepped_on = _watch_optimizers()
    watchers = []
    checkpoint = None  # in a new launch, `run --resume` must find it
    for part in task["parts"]:
        watchers.append(_Watcher(task["saved_at"] if part == "start" else task["steps"]))
        trainer = make_trainer()
        trainer.add_callback(watchers[-1])
        trainer.train(resume_from_checkpoint=checkpoint)
        trainer.accelerator.wait_for_everyone()
        checkpoint = str(Path(OUTPUT, f"checkpoint-{task['saved_at']}"))
    if "finish" in task["parts"]:
        trainer.save_model()
        trainer.save_state()
        # The first model may still be on the card while the second trains.
        report = {
            "first_step": watchers[-1].first_step,
            "peak_allocated_bytes": watchers[0].peak,
            "stepped_on": sorted(stepped_on),
        }
        write_report(report_of_rank(trainer.args.process_index), report)
