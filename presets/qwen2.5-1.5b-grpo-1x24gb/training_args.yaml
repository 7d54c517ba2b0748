# Training arguments, written by ckptlaunch. launch.sh passes them as flags; TRL scripts also take this file as --config.
per_device_train_batch_size: 1  # a micro-batch of 2 would be as fast, and need 16.5 GiB
gradient_accumulation_steps: 64  # 1 × 1 × 64 makes the global batch of 64
bf16: true  # the Trainer's own switch wins over accelerate's
fp16: false  # goes with the line above
optim: "adamw_torch_fused"  # the optimizer whose state the plan counts
activation_checkpointing: false  # there is room, so nothing is recomputed
dtype: "bfloat16"  # TRL would load float32 by default
use_peft: true  # the job's adapters
lora_r: 16  # the job's adapters
lora_alpha: 32  # the job's adapters
lora_dropout: 0.05  # the job's adapters
lora_target_modules: ["all-linear"]  # the job's adapters
max_completion_length: 1024  # the generation that the plan counts
num_generations: 8  # the generation that the plan counts
num_iterations: 1  # the generation that the plan counts
use_vllm: false  # the generation that the plan counts
