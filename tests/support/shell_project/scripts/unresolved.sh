#!/bin/bash
BATCH=$(python prepare.py)
torchrun --nproc_per_node 2 train.py --model_name_or_path Qwen/Qwen3-8B --use_peft --max_length 1024 \
  --per_device_train_batch_size $BATCH --output_dir out $EXTRA_ARGS
