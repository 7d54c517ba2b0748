"""A hand-written Accelerator loop over a fixed global batch of 8."""

import argparse
import json
from pathlib import Path

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM

parser = argparse.ArgumentParser()
parser.add_argument("--model_name_or_path")
parser.add_argument("--batch_size", type=int, default=4)
args = parser.parse_args()

accelerator = Accelerator()
model = AutoModelForCausalLM.from_pretrained(args.model_name_or_path)
model.gradient_checkpointing_enable()
samples = torch.randint(3, 256, (8, 32), generator=torch.Generator().manual_seed(0)).repeat(4, 1)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
model, optimizer, loader = accelerator.prepare(
    model, optimizer, torch.utils.data.DataLoader(samples, args.batch_size)
)

model.train()
history = []
for batch in loader:
    outputs = model(input_ids=batch, labels=batch)
    accelerator.backward(outputs.loss)
    accelerator.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()
    history.append({"loss": accelerator.gather(outputs.loss.detach()[None]).mean().item()})
if accelerator.is_main_process:
    Path("out").mkdir(exist_ok=True)
    Path("out/trainer_state.json").write_text(json.dumps({"log_history": history}))
