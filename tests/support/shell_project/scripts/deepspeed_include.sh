#!/bin/sh
deepspeed --include localhost:4,5 --master_port 29600 train.py \
    --deepspeed ./configs/zero3.json \
    --model_name_or_path Qwen/Qwen3-8B \
    --use_peft True \
    --max_length 512 \
    --per_device_train_batch_size 16
