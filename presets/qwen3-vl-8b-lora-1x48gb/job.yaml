# A vision-language model, with one image of up to a megapixel in each sample.
#   ckptlaunch run --preset qwen3-vl-8b-lora-1x48gb -m trl.scripts.sft --dataset_name DATA --output_dir out
model: Qwen/Qwen3-VL-8B-Instruct
mode: lora
seq_len: 4096
images: 1
image_pixels: 1048576
gpus: 1
gpu_type: l40s
dtype: bf16
lora_targets: all-linear
trainer: trl
