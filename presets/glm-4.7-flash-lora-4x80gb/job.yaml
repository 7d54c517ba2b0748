# A mixture of experts, with adapters on the experts too. PEFT has no dropout for those.
#   ckptlaunch run --preset glm-4.7-flash-lora-4x80gb -m trl.scripts.sft --dataset_name DATA --output_dir out
model: zai-org/GLM-4.7-Flash
mode: lora
seq_len: 4096
gpus: 4
gpu_type: h100-80gb
dtype: bf16
lora_targets: all-linear
lora_dropout: 0
trainer: trl
