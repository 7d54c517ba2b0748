"""`trl_trainers.py TASK MODE`: one of TRL's trainers on short samples. The model is in ./model."""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BitsAndBytesConfig,
)
from trl import DPOConfig, DPOTrainer, RewardConfig, RewardTrainer, SFTConfig, SFTTrainer
from trl.experimental.gkd import GKDConfig, GKDTrainer

PAIR = {"prompt": "the keeper ", "chosen": "lit the lamp", "rejected": "slept"}
CHAT = {"messages": [{"role": "user", "content": "the keeper"}, {"role": "assistant", "content": "slept"}]}
TRAINERS = {
    "sft": (SFTTrainer, SFTConfig, {"text": "the keeper lit the lamp"}),
    "dpo": (DPOTrainer, DPOConfig, PAIR),
    "reward": (RewardTrainer, RewardConfig, PAIR),
    "distill": (GKDTrainer, GKDConfig, CHAT),
}

task, mode = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained("model")
tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
loading = {"dtype": torch.bfloat16}
if mode == "qlora":
    loading["quantization_config"] = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
if task == "reward":
    model = AutoModelForSequenceClassification.from_pretrained("model", num_labels=1, **loading)
else:
    model = AutoModelForCausalLM.from_pretrained("model", **loading)
kind, config, sample = TRAINERS[task]
more = {}
if mode != "full":
    more["peft_config"] = LoraConfig(
        r=8, target_modules="all-linear", task_type="SEQ_CLS" if task == "reward" else "CAUSAL_LM"
    )
if task == "distill":
    more["teacher_model"] = AutoModelForCausalLM.from_pretrained("teacher", dtype=torch.bfloat16)
kind(
    model=model,
    args=config("out", max_length=512, per_device_train_batch_size=2),
    train_dataset=Dataset.from_list([sample] * 16),
    processing_class=tokenizer,
    **more,
).train()
