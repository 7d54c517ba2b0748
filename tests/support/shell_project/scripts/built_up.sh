#!/bin/bash
GPUS=1
while [[ $# -gt 0 ]]; do
  case $1 in
    --gpus) GPUS=$2; shift 2 ;;
    *) shift ;;
  esac
done
CMD="torchrun --nproc_per_node $GPUS train.py"
CMD+=" --model_name_or_path Qwen/Qwen3-8B --use_peft"
CMD="$CMD --max_length 640 --per_device_train_batch_size 5"
echo "$CMD"
eval $CMD
