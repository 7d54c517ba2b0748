#!/bin/bash
cd "$(dirname "$0")/.." || exit 1
ACCELERATE_LOG_LEVEL=info accelerate launch --config_file configs/fsdp.yaml train.py --config configs/sft.yaml
