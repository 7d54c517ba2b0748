"""A trial's script, with transformers' Trainer. `run` reads this file alone, so the model is set up here."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Trainer, TrainingArguments, set_seed

from ckptlaunch.common.own_files import read_json
from ckptlaunch.selftest.child.tiny_training import Task, pad, run_trial, samples, training_arguments
from ckptlaunch.selftest.task_files import TASK


class ModelLoader:
    """Loads the model afresh. `run` adjusts only a script's first load, so a later one copies its settings."""

    def __init__(self, task: Task, mode: str) -> None:
        self.path = task["model"]
        self.mode = mode
        self.options: dict[str, Any] = {}
        if mode == "qlora":
            # bitsandbytes would compile its CPU code, for each shape.
            torch.compiler.set_stance("force_eager")
            dtype = {"bf16": torch.bfloat16, "fp16": torch.float16, "no": torch.float32}[task["precision"]]
            self.options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=dtype,
            )

    def load(self) -> Any:
        model = AutoModelForCausalLM.from_pretrained(self.path, **self.options)
        self.options["dtype"] = model.dtype
        if self.mode == "full":
            return model
        if self.mode == "qlora":
            self.options["quantization_config"] = model.config.quantization_config
        from peft import LoraConfig, get_peft_model

        set_seed(0)
        return get_peft_model(
            model, LoraConfig(r=16, lora_alpha=32, lora_dropout=0.0, target_modules="all-linear")
        )


def main() -> None:
    task = read_json(TASK)
    loader = ModelLoader(task, task["mode"])

    def make_trainer() -> Any:
        arguments = TrainingArguments(**training_arguments(task))
        return Trainer(model=loader.load(), args=arguments, data_collator=pad, train_dataset=samples(task))

    run_trial(task, make_trainer)


if __name__ == "__main__":
    main()
