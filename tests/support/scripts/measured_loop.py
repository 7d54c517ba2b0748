"""A hand-written loop like those of the published runs. Its settings come as JSON, and its model is in ./model."""

import json
import sys

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

run = json.loads(sys.argv[1])
dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
accelerator = Accelerator(gradient_accumulation_steps=run["grad_accum"])
quantisation = None
if run["mode"] == "qlora":
    quantisation = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtypes[run["dtype"]]
    )
model = AutoModelForCausalLM.from_pretrained(
    "model", dtype=dtypes[run["dtype"]], quantization_config=quantisation, use_cache=False
)
if run["mode"] != "full":
    import peft

    if quantisation:
        model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=run["lora_rank"], target_modules=run["lora_targets"])
    )
if run["activation_checkpointing"] == "full":
    model.gradient_checkpointing_enable()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
loader = torch.utils.data.DataLoader(torch.randint(1000, (64, run["seq_len"])), run["micro_batch"])
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

model.train()
for batch in loader:
    with accelerator.accumulate(model):
        if run.get("keep_logits"):
            outputs = model(input_ids=batch, labels=batch)
            loss = outputs.loss
        else:
            loss = model(input_ids=batch, labels=batch).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
