#!/bin/bash
ROOT="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
source "$ROOT/configs/settings.sh"
export PYTHONPATH=$ROOT:$PYTHONPATH
nohup torchrun --nproc-per-node $GPUS -m train --model_name_or_path $MODEL --max_length $LENGTH \
  --use_peft --per_device_train_batch_size 1 > train.log 2>&1 &
