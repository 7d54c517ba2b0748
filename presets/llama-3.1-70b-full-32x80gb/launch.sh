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
  --machine_rank "${NODE_RANK:?set it to the number of this node, from 0}" \
  --main_process_ip "${MASTER_ADDR:?set it to the address of node 0}" \
  --main_process_port "${MASTER_PORT:-29500}" \
  "$@" \
  --per_device_train_batch_size 4 \
  --gradient_accumulation_steps 1 \
  --bf16 true \
  --fp16 false \
  --optim adamw_torch_fused \
  --activation_checkpointing true \
  --activation_checkpointing_kwargs '{"use_reentrant": false}' \
  --per_device_eval_batch_size 4 \
  --max_length 4096 \
  --dtype bfloat16

# Checksums, so that ckptlaunch never overwrites a file that you have edited.
#   accelerate.yaml b31674fe
#   launch.sh 67b25ca4
#   plan.json c3489647
#   training_args.yaml c8bd0446
