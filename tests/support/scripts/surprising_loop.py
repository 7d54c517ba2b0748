"""A hand-written loop with a surprise that reading it does not show. SURPRISE names it."""

import os

import torch
from accelerate import Accelerator, DeepSpeedPlugin
from transformers import AutoModelForCausalLM

surprise = os.environ["SURPRISE"]
settings = {}
if surprise == "plugin":
    settings = {"deepspeed_plugin": DeepSpeedPlugin(zero_stage=2)}
accelerator = Accelerator(**settings)
model = AutoModelForCausalLM.from_pretrained(os.environ["TINY_MODEL"])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = torch.utils.data.DataLoader(torch.full((12, 8), 5), 2)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
model.train()
for number, batch in enumerate(loader, 1):
    accelerator.backward(model(input_ids=batch, labels=batch).loss)
    if number % 3 == 0:
        optimizer.step()
        optimizer.zero_grad()
        print("stepped")
