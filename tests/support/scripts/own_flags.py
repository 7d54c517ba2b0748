"""A Trainer script whose flags have names of its own. One late sample is far longer than the rest."""

import argparse

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

parser = argparse.ArgumentParser()
parser.add_argument("--base", required=True)
parser.add_argument("--longest", type=int, default=200)
parser.add_argument("--bs", type=int, default=1)
parser.add_argument("--accumulate", type=int, default=1)
own = parser.parse_args()

samples = [{"input_ids": list(range(3, 3 + length))} for length in [*range(8, 48), own.longest]]
Trainer(
    AutoModelForCausalLM.from_pretrained(own.base),
    TrainingArguments(
        "out",
        per_device_train_batch_size=own.bs,
        gradient_accumulation_steps=own.accumulate,
        max_steps=3,
        learning_rate=1e-2,
        logging_steps=1,
    ),
    DataCollatorForLanguageModeling(AutoTokenizer.from_pretrained(own.base), mlm=False),
    samples,
).train()
