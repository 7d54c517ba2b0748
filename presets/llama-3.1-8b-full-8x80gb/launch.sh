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
export GLOO_SOCKET_IFNAME="${GLOO_SOCKET_IFNAME-lo}"  # ranks on one machine talk over loopback

exec accelerate launch --config_file "$here/accelerate.yaml" \
  "$@" \
  --per_device_train_batch_size 1 \
  --gradient_accumulation_steps 4 \
  --bf16 true \
  --fp16 false \
  --optim adamw_torch_fused \
  --activation_checkpointing false \
  --per_device_eval_batch_size 1 \
  --accelerator_config '{"gradient_accumulation_kwargs": {"sync_each_batch": true}}' \
  --max_length 4096 \
  --dtype bfloat16

# Checksums, so that ckptlaunch never overwrites a file that you have edited.
#   accelerate.yaml 96dac1a6
#   launch.sh 65c11450
#   plan.json f27d4d05
#   training_args.yaml 2ebd86d7
