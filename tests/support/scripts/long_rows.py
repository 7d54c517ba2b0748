"""Trains on rows of unequal length, evaluates and predicts, so that plain Python can be its reference.

TRAINER is trainer or sft. MODE is full, lora, or head for LoRA on the head too. QUIRKS names its odd habits.
It fails once step FAIL_AFTER has been saved.
"""

import json
import os
import random
from dataclasses import dataclass
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    HfArgumentParser,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

MODE, QUIRKS = os.environ["MODE"], os.environ.get("QUIRKS", "").split()
IS_SFT = os.environ.get("TRAINER") == "sft"


@dataclass
class ModelArguments:
    model_name_or_path: str


class Failure(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if str(state.global_step) == os.environ.get("FAIL_AFTER"):
            trainer.accelerator.wait_for_everyone()
            raise RuntimeError("a planted failure")


def rows(count, seed):
    draw = random.Random(seed)
    samples = [[draw.randrange(3, 200) for _ in range(draw.randrange(9, 62))] for _ in range(count)]
    return Dataset.from_list([{"input_ids": each, "labels": [-100] * 5 + each[5:]} for each in samples])


def penalised_loss(trainer, model, inputs, return_outputs=False, num_items_in_batch=None):
    outputs = model(**inputs, num_items_in_batch=num_items_in_batch)
    loss = outputs.loss + outputs[1].pow(2).mean()
    return (loss, outputs) if return_outputs else loss


if IS_SFT:
    from trl import SFTConfig as TrainingArguments
    from trl import SFTTrainer as Trainer

script, arguments = HfArgumentParser((ModelArguments, TrainingArguments)).parse_args_into_dataclasses()
model = AutoModelForCausalLM.from_pretrained(script.model_name_or_path)
if MODE != "full":
    set_seed(0)
    targets = ["q_proj", "up_proj", "lm_head"] if MODE == "head" else "all-linear"
    model = get_peft_model(
        model, LoraConfig(r=16, lora_alpha=32, target_modules=targets, task_type="CAUSAL_LM")
    )
tokenizer = AutoTokenizer.from_pretrained(script.model_name_or_path)
if "left" in QUIRKS:
    setattr(tokenizer, "padding" + "_side", "left")  # unseen by whoever reads the source
if "idle" in QUIRKS:  # a weight that never gets a gradient, and so has no state in the optimizer
    model.model.idle = torch.nn.Linear(4, 4)
if "compiles" in QUIRKS:  # inductor would take minutes
    torch.compiler.set_stance(force_backend="aot_eager")
if "reads" in QUIRKS:
    Trainer = type("Penalised", (Trainer,), {"compute" + "_loss": penalised_loss})
trainer = Trainer(
    model,
    args=arguments,
    data_collator=None if IS_SFT else DataCollatorForSeq2Seq(tokenizer),
    train_dataset=rows(24, seed=0),
    eval_dataset=rows(8, seed=1),
    processing_class=tokenizer,
    callbacks=[Failure()],
)
trainer.train()
trainer.save_model()
trainer.save_state()
found = {"eval_loss": trainer.evaluate()["eval_loss"]}
found["graphs"] = torch._dynamo.utils.counters["stats"]["unique_graphs"]
if "predicts" in QUIRKS:
    predictions = torch.tensor(trainer.predict(rows(5, seed=2)).predictions)
    found["predictions"] = predictions[:, 8, :3].flatten().tolist()
if trainer.is_world_process_zero():
    Path(arguments.output_dir, "found.json").write_text(json.dumps(found))
