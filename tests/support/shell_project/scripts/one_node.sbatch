#!/bin/bash
#SBATCH -J tune
#SBATCH -p gpu          # the partition
#SBATCH --gres=gpu:l40s:4
#SBATCH --mem=256G
#SBATCH --time=04:00:00
##SBATCH --nodes=9

module load cuda/12.4
eval "$(conda shell.bash hook)"
conda activate tuning
cd $SLURM_SUBMIT_DIR
torchrun --nproc_per_node=$(nvidia-smi -L | wc -l) train.py --config configs/sft.yaml --output_dir out/$SLURM_JOB_ID
