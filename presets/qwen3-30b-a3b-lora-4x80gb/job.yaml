# A mixture of experts, with adapters on attention.
#   ckptlaunch run --preset qwen3-30b-a3b-lora-4x80gb -m trl.scripts.sft --dataset_name DATA --output_dir out
model: Qwen/Qwen3-30B-A3B
mode: lora
seq_len: 4096
gpus: 4
gpu_type: h100-80gb
dtype: bf16
lora_targets: [q_proj, k_proj, v_proj, o_proj]
trainer: trl
