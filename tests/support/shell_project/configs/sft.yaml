model_name_or_path: Qwen/Qwen3-8B
use_peft: true
max_length: 4096
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
output_dir: out
