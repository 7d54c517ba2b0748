"""A Trainer script that sets up MODE (full, lora or qlora) itself, so that plain Python can be its reference.

It fails once step FAIL_AFTER has been saved.
"""

import os
from dataclasses import dataclass
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    DataCollatorForLanguageModeling,
    HfArgumentParser,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)


@dataclass
class ModelArguments:
    model_name_or_path: str


class Failure(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if str(state.global_step) == os.environ.get("FAIL_AFTER"):
            trainer.accelerator.wait_for_everyone()
            raise RuntimeError("a planted failure")


script, arguments = HfArgumentParser((ModelArguments, TrainingArguments)).parse_args_into_dataclasses()
loading = {}
if os.environ["MODE"] == "qlora":
    half = torch.float16 if arguments.fp16 else torch.bfloat16
    loading["dtype"] = half
    loading["quantization_config"] = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=half,
    )
model = AutoModelForCausalLM.from_pretrained(script.model_name_or_path, **loading)
if os.environ["MODE"] != "full":
    set_seed(0)
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
tokenizer = AutoTokenizer.from_pretrained(script.model_name_or_path)
lines = (Path(__file__).parents[3] / "examples" / "lighthouse.txt").read_text().splitlines()
samples = Dataset.from_list([dict(tokenizer(line, truncation=True, max_length=64)) for line in lines])
collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
trainer = Trainer(model, arguments, collator, samples, callbacks=[Failure()])
trainer.train()
trainer.save_model()
trainer.save_state()
