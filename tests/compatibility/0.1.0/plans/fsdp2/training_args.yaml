# Training arguments, written by ckptlaunch. launch.sh passes them as flags; TRL scripts also take this file as --config.
# Without `ckptlaunch run`, the script itself must set:
#   from_pretrained(dtype=torch.bfloat16), and samples of at most 8192 tokens
per_device_train_batch_size: 1  # the next larger would need 91.8 GiB
gradient_accumulation_steps: 8  # 8 × 1 × 8 makes the global batch of 64
bf16: true  # the Trainer's own switch beats accelerate's
fp16: false  # likewise
optim: "adamw_torch_fused"  # the optimizer whose state the plan counts
activation_checkpointing: true  # set by a flag
activation_checkpointing_kwargs: {"use_reentrant": false, "offload": true}  # left unsaid, use_reentrant turns true beside other options
per_device_eval_batch_size: 1  # the default of 8 may not fit
accelerator_config: {"gradient_accumulation_kwargs": {"sync_each_batch": true}}  # gradients are reduced on every pass, so no rank holds them whole
