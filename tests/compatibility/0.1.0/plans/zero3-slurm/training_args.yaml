# Training arguments, written by ckptlaunch. launch.sh passes them as flags; TRL scripts also take this file as --config.
# Without `ckptlaunch run`, the script itself must set:
#   from_pretrained(dtype=torch.bfloat16), and samples of at most 2048 tokens
per_device_train_batch_size: 2  # the whole share of a GPU in one pass
gradient_accumulation_steps: 1  # 16 × 2 × 1 makes the global batch of 32
bf16: true  # the Trainer's own switch beats accelerate's
fp16: false  # likewise
optim: "adamw_torch_fused"  # the optimizer whose state the plan counts
activation_checkpointing: true  # without it this would need 110.5 GiB
activation_checkpointing_kwargs: {"use_reentrant": false, "every_n_layers": 2}  # left unsaid, use_reentrant turns true beside other options
per_device_eval_batch_size: 2  # the default of 8 may not fit
