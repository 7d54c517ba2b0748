# 70B on two consumer cards: sharded, and offloaded to the host.
#   ckptlaunch run --preset llama-3.1-70b-qlora-2x24gb -m trl.scripts.sft --dataset_name DATA --output_dir out
model: meta-llama/Llama-3.1-70B-Instruct
mode: qlora
seq_len: 2048
gpus: 2
gpu_type: rtx-4090
dtype: bf16
double_quant: true
lora_targets: all-linear
trainer: trl
