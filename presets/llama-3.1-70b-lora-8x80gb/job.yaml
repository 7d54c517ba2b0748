# 70B LoRA, sharded over one node.
#   ckptlaunch run --preset llama-3.1-70b-lora-8x80gb -m trl.scripts.sft --dataset_name DATA --output_dir out
model: meta-llama/Llama-3.1-70B-Instruct
mode: lora
seq_len: 4096
gpus: 8
gpu_type: h100-80gb
dtype: bf16
lora_targets: all-linear
trainer: trl
