#!/usr/bin/env bash
# Written by ckptlaunch, and runs without it:  launch.sh SCRIPT ARGS...  or  launch.sh -m MODULE ARGS...
# Only `ckptlaunch run` applies checkpointing exactly 23 layers (launch.sh checkpoints at least as many).
set -euo pipefail
here=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
if [ $# -eq 0 ]; then
  echo "usage: $0 SCRIPT ARGS..." >&2
  exit 2
fi

export PYTORCH_CUDA_ALLOC_CONF="${PYTORCH_CUDA_ALLOC_CONF-expandable_segments:True}"  # keeps the allocator's slack within the margin

exec accelerate launch --config_file "$here/accelerate.yaml" \
  --deepspeed_config_file "$here/deepspeed.json" \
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
  --activation_checkpointing_kwargs '{"use_reentrant": false, "every_n_layers": 2}' \
  --per_device_eval_batch_size 2

# Checksums, so that ckptlaunch never overwrites a file that you have edited.
#   accelerate.yaml 338dc3f8
#   deepspeed.json 2493d2c3
#   job.sbatch 6d02c239
#   launch.sh 2d29c182
#   plan.json 72ed5ba9
#   training_args.yaml ae368f17
