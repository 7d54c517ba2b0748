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
  --per_device_train_batch_size 2 \
  --gradient_accumulation_steps 1 \
  --bf16 true \
  --fp16 false \
  --optim adamw_torch_fused \
  --activation_checkpointing true \
  --activation_checkpointing_kwargs '{"use_reentrant": false}' \
  --per_device_eval_batch_size 2 \
  --max_length 2048 \
  --dtype bfloat16 \
  --use_peft true \
  --lora_r 16 \
  --lora_alpha 32 \
  --lora_dropout 0.05 \
  --lora_target_modules all-linear

# Checksums, so that ckptlaunch never overwrites a file that you have edited.
#   accelerate.yaml cf0d70c5
#   launch.sh 6e79e1f2
#   plan.json 98d01525
#   training_args.yaml 5c018f82
