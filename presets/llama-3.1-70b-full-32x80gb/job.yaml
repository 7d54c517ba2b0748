# A full 70B fine-tune on four nodes.
#   ckptlaunch run --preset llama-3.1-70b-full-32x80gb -m trl.scripts.sft --dataset_name DATA --output_dir out
model: meta-llama/Llama-3.1-70B
mode: full
seq_len: 4096
global_batch: 128
gpus: 32
gpu_type: h100-80gb
dtype: bf16
trainer: trl
