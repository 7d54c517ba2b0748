#!/usr/bin/env bash
# Written by ckptlaunch, and runs without it:  launch.sh SCRIPT ARGS...  or  launch.sh -m MODULE ARGS...
set -euo pipefail
here=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
if [ $# -eq 0 ]; then
  echo "usage: $0 SCRIPT ARGS..." >&2
  exit 2
fi

export GLOO_SOCKET_IFNAME="${GLOO_SOCKET_IFNAME-lo}"  # ranks on one machine talk over loopback

exec accelerate launch --config_file "$here/accelerate.yaml" \
  "$@" \
  --per_device_train_batch_size 1 \
  --gradient_accumulation_steps 4 \
  --bf16 false \
  --fp16 false \
  --optim adamw_torch_fused \
  --activation_checkpointing true \
  --activation_checkpointing_kwargs '{"use_reentrant": false}' \
  --per_device_eval_batch_size 1 \
  --ddp_find_unused_parameters false

# Checksums, so that ckptlaunch never overwrites a file that you have edited.
#   accelerate.yaml cbc8307b
#   launch.sh b55f0c97
#   plan.json 2f9dbbcf
#   training_args.yaml c3171066
