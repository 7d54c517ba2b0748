# Training arguments, written by ckptlaunch. launch.sh passes them as flags; TRL scripts also take this file as --config.
per_device_train_batch_size: 4  # one pass holds all of a GPU's samples
gradient_accumulation_steps: 1  # 32 × 4 × 1 makes the global batch of 128
bf16: true  # the Trainer's own switch wins over accelerate's
fp16: false  # goes with the line above
optim: "adamw_torch_fused"  # the optimizer whose state the plan counts
activation_checkpointing: true  # without it this would need 535.7 GiB
activation_checkpointing_kwargs: {"use_reentrant": false}  # beside other options, use_reentrant would default to true
per_device_eval_batch_size: 4  # the default of 8 may not fit
max_length: 4096  # the longest sample that the plan counts
dtype: "bfloat16"  # TRL would load float32 by default
