"""A LoRA script that parses nothing, and leaves files about as scripts do. The model is in ./model."""

import logging
import shutil
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

PASSES = 3
shutil.rmtree("out", ignore_errors=True)
Path("out/logs").mkdir(parents=True)
logging.basicConfig(filename="train.log")
logging.warning("starting")
tokenizer = AutoTokenizer.from_pretrained("model")
tokenizer.save_pretrained("out")
model = get_peft_model(
    AutoModelForCausalLM.from_pretrained("model"), LoraConfig(r=4, target_modules=["q_proj", "v_proj"])
)
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=2,
    gradient_accumulation_steps=PASSES,
    max_steps=4,
    learning_rate=1e-2,
    logging_steps=1,
    save_steps=1,
    save_total_limit=1,
)
lines = (Path(__file__).parents[3] / "examples" / "lighthouse.txt").read_text().splitlines()
samples = [tokenizer(line, truncation=True, max_length=96) for line in lines]
trainer = Trainer(model, arguments, DataCollatorForLanguageModeling(tokenizer, mlm=False), samples)
try:
    trainer.train()
finally:
    trainer.save_model()
    Path("finished").touch()
