# Training arguments, written by ckptlaunch. launch.sh passes them as flags; TRL scripts also take this file as --config.
per_device_train_batch_size: 1  # a micro-batch of 2 would need 67.6 GiB
gradient_accumulation_steps: 32  # 1 × 1 × 32 makes the global batch of 32
bf16: true  # the Trainer's own switch wins over accelerate's
fp16: false  # goes with the line above
optim: "adamw_torch_fused"  # the optimizer whose state the plan counts
activation_checkpointing: true  # without it this would need 54.4 GiB
activation_checkpointing_kwargs: {"use_reentrant": false, "every_n_layers": 2}  # beside other options, use_reentrant would default to true
per_device_eval_batch_size: 1  # the default of 8 may not fit
max_length: 4096  # the longest sample that the plan counts
dtype: "bfloat16"  # TRL would load float32 by default
use_peft: true  # the job's adapters
lora_r: 16  # the job's adapters
lora_alpha: 32  # the job's adapters
lora_dropout: 0.05  # the job's adapters
lora_target_modules: ["all-linear"]  # the job's adapters
