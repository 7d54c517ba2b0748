# A full fine-tune under FSDP2.
#   ckptlaunch run --preset llama-3.1-8b-full-8x80gb -m trl.scripts.sft --dataset_name DATA --output_dir out
model: meta-llama/Llama-3.1-8B
mode: full
seq_len: 4096
gpus: 8
gpu_type: a100-80gb
dtype: bf16
strategy: fsdp
trainer: trl
