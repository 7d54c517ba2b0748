# Plain data parallelism: the model fits on each card.
#   ckptlaunch run --preset llama-3.1-8b-lora-8x80gb -m trl.scripts.sft --dataset_name DATA --output_dir out
model: meta-llama/Llama-3.1-8B-Instruct
mode: lora
seq_len: 2048
gpus: 8
gpu_type: h100-80gb
dtype: bf16
lora_targets: all-linear
trainer: trl
