#!/usr/bin/env bash
# Written by ckptlaunch, and runs without it:  launch.sh SCRIPT ARGS...  or  launch.sh -m MODULE ARGS...
# Only `ckptlaunch run` applies checkpointing exactly 20 layers (launch.sh checkpoints at least as many).
# Only `ckptlaunch run` applies activation offload that overlaps with compute (launch.sh uses the blocking copy).
# Only `ckptlaunch run` applies reducing gradients in fp32 (launch.sh reduces in the mixed precision).
set -euo pipefail
here=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
if [ $# -eq 0 ]; then
  echo "usage: $0 SCRIPT ARGS..." >&2
  exit 2
fi

export PYTORCH_CUDA_ALLOC_CONF="${PYTORCH_CUDA_ALLOC_CONF-expandable_segments:True}"  # keeps the allocator's slack within the margin
export NCCL_DEBUG=INFO

exec accelerate launch --config_file "$here/accelerate.yaml" \
  "$@" \
  --per_device_train_batch_size 1 \
  --gradient_accumulation_steps 8 \
  --bf16 true \
  --fp16 false \
  --optim adamw_torch_fused \
  --activation_checkpointing true \
  --activation_checkpointing_kwargs '{"use_reentrant": false, "offload": true}' \
  --per_device_eval_batch_size 1 \
  --accelerator_config '{"gradient_accumulation_kwargs": {"sync_each_batch": true}}'

# Checksums, so that ckptlaunch never overwrites a file that you have edited.
#   accelerate.yaml d0fa5d5e
#   launch.sh a4f10741
#   plan.json e963e66e
#   training_args.yaml 3d6e5e52
