#!/usr/bin/env bash
# Written by ckptlaunch, and runs without it:  launch.sh SCRIPT ARGS...  or  launch.sh -m MODULE ARGS...
# Only `ckptlaunch run` applies loading the quantised model through the host (for launch.sh, pass device_map='cpu' to from_pretrained, and allow time for the host's cores to quantise it).
# Only `ckptlaunch run` applies one copy of the loaded weights on each node (with launch.sh each rank has its own, and a node needs 123.5 GiB of host memory).
set -euo pipefail
here=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
if [ $# -eq 0 ]; then
  echo "usage: $0 SCRIPT ARGS..." >&2
  exit 2
fi

export PYTORCH_CUDA_ALLOC_CONF="${PYTORCH_CUDA_ALLOC_CONF-${PYTORCH_ALLOC_CONF-expandable_segments:True}}"  # keeps the allocator's slack within the margin
export USE_HUB_KERNELS="${USE_HUB_KERNELS-1}"  # the plan's kernels come from the hub; 0 goes without them
export NCCL_P2P_DISABLE="${NCCL_P2P_DISABLE-1}"  # a rtx-4090 has no working peer-to-peer, and NCCL would hang
export GLOO_SOCKET_IFNAME="${GLOO_SOCKET_IFNAME-lo}"  # ranks on one machine talk over loopback

exec accelerate launch --config_file "$here/accelerate.yaml" \
  "$@" \
  --per_device_train_batch_size 4 \
  --gradient_accumulation_steps 4 \
  --bf16 true \
  --fp16 false \
  --optim adamw_torch_fused \
  --activation_checkpointing true \
  --activation_checkpointing_kwargs '{"use_reentrant": false}' \
  --per_device_eval_batch_size 4 \
  --accelerator_config '{"gradient_accumulation_kwargs": {"sync_each_batch": true}}' \
  --max_length 2048 \
  --dtype bfloat16 \
  --use_peft true \
  --lora_r 16 \
  --lora_alpha 32 \
  --lora_dropout 0.05 \
  --lora_target_modules all-linear \
  --load_in_4bit true \
  --bnb_4bit_quant_type nf4 \
  --use_bnb_nested_quant true \
  --bnb_4bit_quant_storage bfloat16

# Checksums, so that ckptlaunch never overwrites a file that you have edited.
#   accelerate.yaml b821fa44
#   launch.sh da2574c1
#   plan.json f08d11c7
#   training_args.yaml c330f87c
