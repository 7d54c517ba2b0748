#!/usr/bin/env bash
# Written by ckptlaunch, and runs without it:  launch.sh SCRIPT ARGS...  or  launch.sh -m MODULE ARGS...
set -euo pipefail
here=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
if [ $# -eq 0 ]; then
  echo "usage: $0 SCRIPT ARGS..." >&2
  exit 2
fi

export PYTORCH_CUDA_ALLOC_CONF="${PYTORCH_CUDA_ALLOC_CONF-${PYTORCH_ALLOC_CONF-expandable_segments:True}}"  # keeps the allocator's slack within the margin
export USE_HUB_KERNELS="${USE_HUB_KERNELS-1}"  # the plan's kernels come from the hub; 0 goes without them

exec accelerate launch --config_file "$here/accelerate.yaml" \
  --deepspeed_config_file "$here/deepspeed.json" \
  "$@" \
  --per_device_train_batch_size 2 \
  --gradient_accumulation_steps 4 \
  --bf16 true \
  --fp16 false \
  --optim adamw_torch_fused \
  --activation_checkpointing false \
  --per_device_eval_batch_size 2 \
  --max_length 2048 \
  --dtype bfloat16

# Checksums, so that ckptlaunch never overwrites a file that you have edited.
#   accelerate.yaml 4dca49fe
#   deepspeed.json fe13f5a2
#   launch.sh 6d339c34
#   plan.json c2a464f8
#   training_args.yaml 9ad9c0d7
