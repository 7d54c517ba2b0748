#!/usr/bin/env bash
# Written by ckptlaunch, and runs without it:  launch.sh SCRIPT ARGS...  or  launch.sh -m MODULE ARGS...
set -euo pipefail
here=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
if [ $# -eq 0 ]; then
  echo "usage: $0 SCRIPT ARGS..." >&2
  exit 2
fi

export PYTORCH_CUDA_ALLOC_CONF="${PYTORCH_CUDA_ALLOC_CONF-${PYTORCH_ALLOC_CONF-expandable_segments:False}}"  # vLLM's sleep mode uses a memory pool, which expandable segments do not allow
export USE_HUB_KERNELS="${USE_HUB_KERNELS-1}"  # the plan's kernels come from the hub; 0 goes without them
export GLOO_SOCKET_IFNAME="${GLOO_SOCKET_IFNAME-lo}"  # ranks on one machine talk over loopback

exec accelerate launch --config_file "$here/accelerate.yaml" \
  "$@" \
  --per_device_train_batch_size 1 \
  --gradient_accumulation_steps 32 \
  --bf16 true \
  --fp16 false \
  --optim adamw_torch_fused \
  --activation_checkpointing false \
  --accelerator_config '{"gradient_accumulation_kwargs": {"sync_each_batch": true}}' \
  --dtype bfloat16 \
  --max_completion_length 4096 \
  --num_generations 8 \
  --num_iterations 1 \
  --use_vllm true \
  --vllm_mode colocate \
  --vllm_gpu_memory_utilization 0.61 \
  --vllm_enable_sleep_mode true \
  --vllm_tensor_parallel_size 1 \
  --vllm_max_model_length 40960

# Checksums, so that ckptlaunch never overwrites a file that you have edited.
#   accelerate.yaml d9e0b14c
#   launch.sh 0af1a79f
#   plan.json 4fc54a67
#   training_args.yaml bfb1cb49
