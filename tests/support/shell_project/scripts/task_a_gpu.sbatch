#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=4
#SBATCH --gpus-per-task=1
#SBATCH --cpus-per-task=8
export RANK=$SLURM_PROCID
srun python train.py --config configs/sft.yaml
