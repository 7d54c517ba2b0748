"""A trial's script, with TRL's SFTTrainer and so with its loss."""

from typing import Any

from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

from ckptlaunch.common.own_files import read_json
from ckptlaunch.selftest.child.tiny_training import Task, run_trial, samples, training_arguments
from ckptlaunch.selftest.child.trainer_trial import ModelLoader
from ckptlaunch.selftest.task_files import TASK


def _trainer(task: Task, loader: ModelLoader) -> Any:
    """The samples are ids already, so the tokenizer only names the padding."""
    words = Tokenizer(models.WordLevel({"<pad>": 0}, unk_token="<pad>"))
    return SFTTrainer(
        model=loader.load(),
        args=SFTConfig(**training_arguments(task)),
        train_dataset=Dataset.from_list(samples(task)),
        processing_class=PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="<pad>", eos_token="<pad>"
        ),
    )


def main() -> None:
    task = read_json(TASK)
    loader = ModelLoader(task, task["mode"])
    run_trial(task, lambda: _trainer(task, loader))


if __name__ == "__main__":
    main()
