#!/bin/bash
SIZE=${1:-small}
case "$SIZE" in
  small) BATCH=8; EXTRA="--use_peft" ;;
  large) BATCH=1; EXTRA="" ;;
  *) echo "usage: $0 small|large"; exit 1 ;;
esac
if [ "$DEBUG" = 1 ]; then LENGTH=64; else LENGTH=1024; fi
CUDA_VISIBLE_DEVICES=3 python3 -u train.py --model_name_or_path Qwen/Qwen3-8B --max_length $LENGTH \
  --per_device_train_batch_size $BATCH $EXTRA
