# Long context on one node: its GPUs share each sequence, so nothing is offloaded.
#   ckptlaunch run --preset llama-3.1-70b-lora-128k-8x80gb -m trl.scripts.sft --dataset_name DATA --output_dir out
model: meta-llama/Llama-3.1-70B-Instruct
mode: lora
seq_len: 128k
global_batch: 8
gpus: 8
gpu_type: h100-80gb
dtype: bf16
offload: none
lora_targets: all-linear
trainer: trl
