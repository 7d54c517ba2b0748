# A full fine-tune under ZeRO-2.
#   ckptlaunch run --preset mistral-7b-full-zero2-4x80gb -m trl.scripts.sft --dataset_name DATA --output_dir out
model: mistralai/Mistral-7B-v0.3
mode: full
seq_len: 2048
gpus: 4
gpu_type: a100-80gb
dtype: bf16
strategy: zero2
trainer: trl
