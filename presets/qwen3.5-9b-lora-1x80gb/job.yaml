# A hybrid of linear and full attention.
#   ckptlaunch run --preset qwen3.5-9b-lora-1x80gb -m trl.scripts.sft --dataset_name DATA --output_dir out
model: Qwen/Qwen3.5-9B
mode: lora
seq_len: 8k
gpus: 1
gpu_type: h100-80gb
dtype: bf16
lora_targets: all-linear
trainer: trl
