#!/bin/bash
train() {
  local rate=$1
  torchrun --nproc_per_node 2 train.py --model_name_or_path Qwen/Qwen3-8B --use_peft --max_length 768 \
    --per_device_train_batch_size 3 --learning_rate "$rate" --output_dir out/$rate-$seed/model
}
python prepare.py && mkdir -p out
for rate in 1e-4 2e-4; do
  for seed in {1..3}; do train $rate; done
done
