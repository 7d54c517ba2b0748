#!/usr/bin/env bash
# Written by ckptlaunch, and runs without it:  launch.sh SCRIPT ARGS...  or  launch.sh -m MODULE ARGS...
# Only `ckptlaunch run` applies SDPA's memory-efficient kernel for grouped queries (launch.sh falls back to the math kernel on unpadded batches).
set -euo pipefail
here=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
if [ $# -eq 0 ]; then
  echo "usage: $0 SCRIPT ARGS..." >&2
  exit 2
fi

export PYTORCH_CUDA_ALLOC_CONF="${PYTORCH_CUDA_ALLOC_CONF-${PYTORCH_ALLOC_CONF-expandable_segments:True}}"  # keeps the allocator's slack within the margin
export USE_HUB_KERNELS="${USE_HUB_KERNELS-1}"  # the plan's kernels come from the hub; 0 goes without them
visible=${CUDA_VISIBLE_DEVICES-0}
export CUDA_VISIBLE_DEVICES="${visible%%,*}"  # a process that sees several GPUs turns on nn.DataParallel

exec accelerate launch --config_file "$here/accelerate.yaml" \
  "$@" \
  --per_device_train_batch_size 1 \
  --gradient_accumulation_steps 32 \
  --bf16 false \
  --fp16 true \
  --optim adamw_torch_fused \
  --activation_checkpointing false \
  --per_device_eval_batch_size 1 \
  --max_length 1024 \
  --dtype float16 \
  --use_peft true \
  --lora_r 16 \
  --lora_alpha 32 \
  --lora_dropout 0.05 \
  --lora_target_modules all-linear

# Checksums, so that ckptlaunch never overwrites a file that you have edited.
#   accelerate.yaml a35ca225
#   launch.sh 86b168cd
#   plan.json 45532822
#   training_args.yaml 12938afe
