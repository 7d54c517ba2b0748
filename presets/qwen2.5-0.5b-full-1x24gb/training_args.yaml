# Training arguments, written by ckptlaunch. launch.sh passes them as flags; TRL scripts also take this file as --config.
per_device_train_batch_size: 1  # a micro-batch of 2 would take 7.9% longer
gradient_accumulation_steps: 32  # 1 × 1 × 32 makes the global batch of 32
bf16: true  # the Trainer's own switch wins over accelerate's
fp16: false  # goes with the line above
optim: "adamw_torch_fused"  # the optimizer whose state the plan counts
activation_checkpointing: false  # there is room, so nothing is recomputed
per_device_eval_batch_size: 1  # the default of 8 may not fit
max_length: 2048  # the longest sample that the plan counts
dtype: "float32"  # TRL would load float32 by default
