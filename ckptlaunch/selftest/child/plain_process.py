"""Train in each mode with nothing of ckptlaunch's in the way: one process, one pass a step, and no interruption."""

import traceback

from transformers import Trainer, TrainingArguments

from ckptlaunch.common.own_files import read_json
from ckptlaunch.common.writing import write_report
from ckptlaunch.selftest.child.tiny_training import Task, pad, samples, training_arguments
from ckptlaunch.selftest.child.trainer_trial import ModelLoader
from ckptlaunch.selftest.task_files import OUTPUT, REPORT, TASK


def _train(task: Task, mode: str) -> None:
    own = {
        "output_dir": str(mode / OUTPUT),
        "per_device_train_batch_size": task["global_batch"],
        "save_strategy": "no",
        "use_cpu": task["precision"] == "no",
    }
    arguments = TrainingArguments(**training_arguments(task) | own)
    model = ModelLoader(task, mode).load()
    trainer = Trainer(model=model, args=arguments, data_collator=pad, train_dataset=samples(task))
    trainer.train()
    trainer.save_model()
    trainer.save_state()


def main() -> None:
    task = read_json(TASK)
    errors = {}
    for mode in task["modes"]:
        try:
            _train(task, mode)
        except Exception as error:  # a library that is broken for one mode leaves the others to be checked
            traceback.print_exc()
            errors[mode] = traceback.format_exception_only(error)[0].strip()
    write_report(REPORT, errors)


if __name__ == "__main__":
    main()
