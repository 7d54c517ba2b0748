#!/bin/bash
STAGE=2
cat > ds.json <<EOF
{
  "train_micro_batch_size_per_gpu": "auto",
  "bf16": {"enabled": true},
  "zero_optimization": {"stage": $STAGE}
}
EOF
deepspeed --num_gpus=8 train.py --deepspeed ds.json --model_name_or_path Qwen/Qwen3-8B \
  --max_length 1024 --per_device_train_batch_size 1
