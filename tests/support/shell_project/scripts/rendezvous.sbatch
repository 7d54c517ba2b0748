#!/bin/bash
#SBATCH -N 4
#SBATCH --gpus-per-node a100:4
nodes=( $(scontrol show hostnames "$SLURM_JOB_NODELIST") )
head=$(srun --nodes=1 --ntasks=1 -w "${nodes[0]}" hostname --ip-address)
srun torchrun --nnodes $SLURM_JOB_NUM_NODES --nproc_per_node gpu --rdzv_id $RANDOM --rdzv_backend c10d \
  --rdzv_endpoint $head:29500 train.py --config configs/sft.yaml
