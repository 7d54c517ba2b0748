# ZeRO-3 with the optimizer on the host.
#   ckptlaunch run --preset qwen2.5-32b-full-zero3-8x80gb -m trl.scripts.sft --dataset_name DATA --output_dir out
model: Qwen/Qwen2.5-32B
mode: full
seq_len: 4096
gpus: 8
gpu_type: a100-80gb
host_memory: 1100GiB
dtype: bf16
strategy: zero3
offload: [optimizer]
trainer: trl
