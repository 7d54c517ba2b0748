# 405B LoRA on four nodes.
#   ckptlaunch run --preset llama-3.1-405b-lora-32x80gb -m trl.scripts.sft --dataset_name DATA --output_dir out
model: meta-llama/Llama-3.1-405B-Instruct
mode: lora
seq_len: 2048
global_batch: 64
gpus: 32
gpu_type: h100-80gb
dtype: bf16
lora_targets: all-linear
trainer: trl
