#!/usr/bin/env bash
set -euo pipefail

MODEL=${MODEL:-"Qwen/Qwen3-8B"}
: "${LENGTH:=2048}"
GPUS="${1:-4}"

torchrun --standalone --nproc_per_node="$GPUS" train.py \
    --model_name_or_path "$MODEL" \
    --max_length $LENGTH \
    --use_peft --lora_r 64 \
    --per_device_train_batch_size 2 \
    --output_dir "runs/${MODEL##*/}-$(date +%m%d)"
