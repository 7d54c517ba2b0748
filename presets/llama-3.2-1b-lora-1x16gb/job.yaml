# LoRA on a free-tier card, in fp16.
#   ckptlaunch run --preset llama-3.2-1b-lora-1x16gb -m trl.scripts.sft --dataset_name DATA --output_dir out
model: meta-llama/Llama-3.2-1B-Instruct
mode: lora
seq_len: 1024
gpus: 1
gpu_type: t4
dtype: fp16
mixed_precision: fp16
lora_targets: all-linear
trainer: trl
