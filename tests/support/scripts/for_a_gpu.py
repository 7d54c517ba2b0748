"""An int8 Trainer script that only a GPU could run. It reports, evaluates and uploads."""

import huggingface_hub
import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Trainer, TrainingArguments

huggingface_hub.create_repo("someone/tuned")
model = AutoModelForCausalLM.from_pretrained(
    "Qwen/Qwen2.5-0.5B",
    dtype=torch.float16,
    device_map={"": 0},
    quantization_config=BitsAndBytesConfig(load_in_8bit=True),
)
model = get_peft_model(prepare_model_for_kbit_training(model), LoraConfig(target_modules=["q_proj"]))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(1000, (4, 256))]
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=2,
    fp16=not torch.cuda.is_bf16_supported(),
    optim="paged_adamw_8bit",
    eval_strategy="steps",
    eval_steps=1,
    dataloader_num_workers=2,
    report_to="wandb",
    push_to_hub=True,
)
trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
trainer.train(resume_from_checkpoint=True)
trainer.push_to_hub()
