"""What benchmarks/host_memory.py launches: a plain Trainer script that says which phase it is in."""

from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from resident_meter import Board, watch_pretend_card
from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainerCallback, TrainingArguments


@dataclass
class ScriptArguments:
    model_name_or_path: str
    dtype: str = "auto"
    rank_zero_first: bool = False


class Phases(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        enter("training")

    def on_step_end(self, args, state, control, **_):
        enter("save")


def enter(phase):
    training.distributed_state.wait_for_everyone()
    board.enter(phase)
    training.distributed_state.wait_for_everyone()


script, training = HfArgumentParser((ScriptArguments, TrainingArguments)).parse_args_into_dataclasses()
board = Board(Path(), training.world_size)
if torch.cuda.is_available():
    watch_pretend_card(board, training.process_index)
with training.distributed_state.main_process_first() if script.rank_zero_first else nullcontext():
    model = AutoModelForCausalLM.from_pretrained(script.model_name_or_path, dtype=script.dtype)
enter("load")  # so that the ranks hold their models at the same time, as they may
tokens = list(range(16))
trainer = Trainer(
    model=model,
    args=training,
    train_dataset=[{"input_ids": tokens, "labels": tokens}] * 64,
    callbacks=[Phases()],
)
trainer.train()
trainer.save_model()
training.distributed_state.destroy_process_group()
