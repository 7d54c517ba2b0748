# From this folder:  ckptlaunch run train.py --output_dir output --max_steps 10 --learning_rate 1e-3
model: HuggingFaceTB/SmolLM2-135M-Instruct
mode: lora
seq_len: 64
global_batch: 8
