# QLoRA on one consumer card.
#   ckptlaunch run --preset llama-3.1-8b-qlora-1x24gb -m trl.scripts.sft --dataset_name DATA --output_dir out
model: meta-llama/Llama-3.1-8B-Instruct
mode: qlora
seq_len: 2048
gpus: 1
gpu_type: rtx-4090
dtype: bf16
double_quant: true
lora_targets: all-linear
trainer: trl
