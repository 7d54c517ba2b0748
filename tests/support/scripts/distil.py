"""TRL's GKD, which writes down how its teacher was run."""

import json
import os
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl.experimental.gkd import GKDConfig, GKDTrainer

name = os.environ["TINY_MODEL"]
tokenizer = AutoTokenizer.from_pretrained(name)
tokenizer.chat_template = "{% for m in messages %}{{ m.content }} <eos> {% endfor %}"
student = AutoModelForCausalLM.from_pretrained(name)
teacher = AutoModelForCausalLM.from_pretrained(name, device_map="auto")
teacher.gradient_checkpointing_enable()
calls = []


def note(layer, inputs):
    calls.append(
        {
            "grad": torch.is_grad_enabled(),
            "checkpointed": layer.gradient_checkpointing or "forward" in vars(layer),
        }
    )


teacher.model.layers[0].register_forward_pre_hook(note)
turns = [{"role": "user", "content": "The lamp was lit"}, {"role": "assistant", "content": "All is well ."}]
arguments = GKDConfig(
    "out",
    per_device_train_batch_size=2,
    max_steps=3,
    lmbda=0.0,
    max_length=32,
    save_strategy="no",
    bf16=False,
)
trainer = GKDTrainer(
    student,
    teacher,
    arguments,
    train_dataset=Dataset.from_list([{"messages": turns}] * 16),
    processing_class=tokenizer,
)
trainer.train()
facts = {
    "calls": calls,
    "gradients": any(p.grad is not None for p in teacher.parameters()),
    "data_parallel": arguments.n_gpu > 1,
}
facts["own_device"] = {p.device for p in teacher.parameters()} == {p.device for p in student.parameters()}
Path(f"teacher-{os.environ['RANK']}.json").write_text(json.dumps(facts))
