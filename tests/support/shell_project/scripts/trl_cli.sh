#!/bin/zsh
source .venv/bin/activate
trl dpo --model_name_or_path Qwen/Qwen3-8B --dataset_name pairs --use_peft --load_in_4bit \
  --max_length 1536 --per_device_train_batch_size 1 --accelerate_config multi_gpu --num_processes 2
