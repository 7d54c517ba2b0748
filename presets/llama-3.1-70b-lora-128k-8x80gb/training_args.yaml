# Training arguments, written by ckptlaunch. launch.sh passes them as flags; TRL scripts also take this file as --config.
# Without `ckptlaunch run`, the script itself must set:
#   one sample in a row, padded on the right: ring attention has no mask
per_device_train_batch_size: 1  # a micro-batch of 2 would need 86.8 GiB
gradient_accumulation_steps: 8  # 1 × 1 × 8 makes the global batch of 8
bf16: true  # the Trainer's own switch wins over accelerate's
fp16: false  # goes with the line above
optim: "adamw_torch_fused"  # the optimizer whose state the plan counts
activation_checkpointing: true  # without it this would need 664.4 GiB
activation_checkpointing_kwargs: {"use_reentrant": false}  # beside other options, use_reentrant would default to true
per_device_eval_batch_size: 1  # the default of 8 may not fit
accelerator_config: {"gradient_accumulation_kwargs": {"sync_each_batch": true}}  # gradients are reduced on every pass, so no rank holds them whole
max_length: 131072  # the longest sample that the plan counts
dtype: "bfloat16"  # TRL would load float32 by default
pad_to_multiple_of: 16  # each GPU takes two pieces of a sample
use_peft: true  # the job's adapters
lora_r: 16  # the job's adapters
lora_alpha: 32  # the job's adapters
lora_dropout: 0.05  # the job's adapters
lora_target_modules: ["all-linear"]  # the job's adapters
