# GRPO on one card, with transformers generating. Prompts have up to 512 tokens.
#   ckptlaunch run --preset qwen2.5-1.5b-grpo-1x24gb -m trl.scripts.grpo --dataset_name DATA --reward_funcs accuracy_reward --output_dir out
model: Qwen/Qwen2.5-1.5B-Instruct
task: grpo
mode: lora
seq_len: 1536
completion_len: 1024
num_generations: 8
global_batch: 64
gpus: 1
gpu_type: rtx-4090
dtype: bf16
lora_targets: all-linear
trainer: trl
