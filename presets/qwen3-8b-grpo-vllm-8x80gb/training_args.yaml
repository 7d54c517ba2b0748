# Training arguments, written by ckptlaunch. launch.sh passes them as flags; TRL scripts also take this file as --config.
per_device_train_batch_size: 1  # a micro-batch of 2 would need 96.0 GiB
gradient_accumulation_steps: 32  # 8 × 1 × 32 makes the global batch of 256
bf16: true  # the Trainer's own switch wins over accelerate's
fp16: false  # goes with the line above
optim: "adamw_torch_fused"  # the optimizer whose state the plan counts
activation_checkpointing: false  # there is room, so nothing is recomputed
accelerator_config: {"gradient_accumulation_kwargs": {"sync_each_batch": true}}  # gradients are reduced on every pass, so no rank holds them whole
dtype: "bfloat16"  # TRL would load float32 by default
max_completion_length: 4096  # the generation that the plan counts
num_generations: 8  # the generation that the plan counts
num_iterations: 1  # the generation that the plan counts
use_vllm: true  # the generation that the plan counts
vllm_mode: "colocate"  # the generation that the plan counts
vllm_gpu_memory_utilization: 0.61  # the largest share that leaves room for training
vllm_enable_sleep_mode: true  # with vLLM awake in training the job would take 5% longer
vllm_tensor_parallel_size: 1  # the job's
vllm_max_model_length: 40960  # vLLM starts only if its cache holds one sequence of this length
