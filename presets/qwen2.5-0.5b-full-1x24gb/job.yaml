# Every weight of a small model, with fp32 master weights.
#   ckptlaunch run --preset qwen2.5-0.5b-full-1x24gb -m trl.scripts.sft --dataset_name DATA --output_dir out
model: Qwen/Qwen2.5-0.5B
mode: full
seq_len: 2048
gpus: 1
gpu_type: rtx-4090
dtype: fp32
trainer: trl
