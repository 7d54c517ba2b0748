# Training arguments, written by ckptlaunch. launch.sh passes them as flags; TRL scripts also take this file as --config.
per_device_train_batch_size: 2  # a micro-batch of 4 would need 96.0 GiB
gradient_accumulation_steps: 4  # 4 × 2 × 4 makes the global batch of 32
bf16: true  # the Trainer's own switch wins over accelerate's
fp16: false  # goes with the line above
optim: "adamw_torch_fused"  # the optimizer whose state the plan counts
activation_checkpointing: false  # there is room, so nothing is recomputed
per_device_eval_batch_size: 2  # the default of 8 may not fit
max_length: 2048  # the longest sample that the plan counts
dtype: "bfloat16"  # TRL would load float32 by default
