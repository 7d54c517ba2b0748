"""A Trainer script that parses nothing: every setting is written here. Paths come from the environment."""

import os
from pathlib import Path

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

name = os.environ["TINY_MODEL"]
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name)
batch = int("2")  # not a literal, so only running the script shows it
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=batch,
    gradient_accumulation_steps=batch,
    gradient_checkpointing=True,
    max_steps=4,
    learning_rate=1e-2,
    logging_steps=1,
    save_strategy="no",
)
lines = (Path(__file__).parents[3] / "examples" / "lighthouse.txt").read_text().splitlines()
trainer = Trainer(
    model,
    arguments,
    DataCollatorForLanguageModeling(tokenizer, mlm=False),
    [tokenizer(line) for line in lines],
)
trainer.train()
trainer.save_model()
trainer.save_state()
