# LoRA on one workstation card.
#   ckptlaunch run --preset qwen3-8b-lora-1x48gb -m trl.scripts.sft --dataset_name DATA --output_dir out
model: Qwen/Qwen3-8B
mode: lora
seq_len: 4096
gpus: 1
gpu_type: l40s
dtype: bf16
lora_targets: all-linear
trainer: trl
