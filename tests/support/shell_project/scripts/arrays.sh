#!/bin/bash
LAUNCH=(--nproc_per_node 8 --master_port $((29000 + RANDOM % 1000)))
ARGS=(
    --model_name_or_path Qwen/Qwen3-8B  # the base model
    --max_length 8192
    # --use_peft
    --per_device_train_batch_size 1
)
ARGS+=(--fsdp "full_shard auto_wrap")
python -m torch.distributed.run "${LAUNCH[@]}" train.py "${ARGS[@]}" "$@" 2>&1 | tee train.log
