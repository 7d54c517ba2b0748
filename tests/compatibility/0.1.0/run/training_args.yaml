# Training arguments, written by ckptlaunch. launch.sh passes them as flags; TRL scripts also take this file as --config.
# Without `ckptlaunch run`, the script itself must set:
#   from_pretrained(dtype=torch.float32), and samples of at most 64 tokens
per_device_train_batch_size: 1  # the last attempt ran out of memory
gradient_accumulation_steps: 4  # the last attempt ran out of memory
bf16: false  # the Trainer's own switch beats accelerate's
fp16: false  # likewise
optim: "adamw_torch_fused"  # the optimizer whose state the plan counts
activation_checkpointing: true  # set by a flag
activation_checkpointing_kwargs: {"use_reentrant": false}  # left unsaid, use_reentrant turns true beside other options
per_device_eval_batch_size: 1  # the default of 8 may not fit
ddp_find_unused_parameters: false  # every trained weight is used, and the search for others costs time
