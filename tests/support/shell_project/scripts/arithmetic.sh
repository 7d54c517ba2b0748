#!/bin/bash
export CUDA_VISIBLE_DEVICES=0,1,2,3
NUM_GPUS=$(echo $CUDA_VISIBLE_DEVICES | tr ',' '\n' | wc -l)
BATCH_PER_GPU=2
TOTAL_BATCH=128
STEPS=$(($TOTAL_BATCH/$NUM_GPUS/$BATCH_PER_GPU))
echo "Training on $NUM_GPUS GPUs with $STEPS accumulation steps"

accelerate launch --mixed_precision bf16 --num_machines 1 --num_processes $NUM_GPUS \
    --use_deepspeed --deepspeed_config_file configs/zero3.json \
    train.py --model_name_or_path Qwen/Qwen3-8B --max_length 2048 \
    --per_device_train_batch_size $BATCH_PER_GPU --gradient_accumulation_steps $STEPS
