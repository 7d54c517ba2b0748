#!/usr/bin/env bash
# Written by ckptlaunch, and runs without it:  launch.sh SCRIPT ARGS...  or  launch.sh -m MODULE ARGS...
# Only `ckptlaunch run` applies checkpointing exactly 1 layers (launch.sh checkpoints at least as many).
set -euo pipefail
here=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
if [ $# -eq 0 ]; then
  echo "usage: $0 SCRIPT ARGS..." >&2
  exit 2
fi

export PYTORCH_CUDA_ALLOC_CONF="${PYTORCH_CUDA_ALLOC_CONF-expandable_segments:True}"  # keeps the allocator's slack within the margin

exec accelerate launch --config_file "$here/accelerate.yaml" \
  --deepspeed_config_file "$here/deepspeed.json" \
  "$@" \
  --per_device_train_batch_size 2 \
  --gradient_accumulation_steps 4 \
  --bf16 true \
  --fp16 false \
  --optim adamw_torch_fused \
  --activation_checkpointing true \
  --activation_checkpointing_kwargs '{"use_reentrant": false, "every_n_layers": 32}' \
  --per_device_eval_batch_size 2 \
  --max_length 2048 \
  --dtype bfloat16

# Checksums, so that ckptlaunch never overwrites a file that you have edited.
#   accelerate.yaml 06fe3253
#   deepspeed.json fe13f5a2
#   launch.sh 6e68e97d
#   plan.json 600b79e8
#   training_args.yaml a3483cc6
