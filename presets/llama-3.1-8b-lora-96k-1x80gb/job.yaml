# Long context on one card, with activation offload.
#   ckptlaunch run --preset llama-3.1-8b-lora-96k-1x80gb -m trl.scripts.sft --dataset_name DATA --output_dir out
model: meta-llama/Llama-3.1-8B-Instruct
mode: lora
seq_len: 96k
global_batch: 8
gpus: 1
gpu_type: h100-80gb
dtype: bf16
padded: false
loss: fused
lora_targets: all-linear
trainer: trl
