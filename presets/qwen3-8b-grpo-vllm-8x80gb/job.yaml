# GRPO with vLLM on the cards that train. Prompts have up to 1,024 tokens.
#   ckptlaunch run --preset qwen3-8b-grpo-vllm-8x80gb -m trl.scripts.grpo --dataset_name DATA --reward_funcs accuracy_reward --output_dir out
model: Qwen/Qwen3-8B
task: grpo
mode: full
seq_len: 5k
completion_len: 4k
num_generations: 8
global_batch: 256
vllm: colocate
gpus: 8
gpu_type: h100-80gb
dtype: bf16
trainer: trl
