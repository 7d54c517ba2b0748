#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --constraint=h100
#SBATCH --exclusive

export MASTER_ADDR=$(scontrol show hostnames $SLURM_JOB_NODELIST | head -n 1)
export NCCL_DEBUG=WARN
export LAUNCHER="accelerate launch \
    --config_file configs/fsdp.yaml \
    --num_machines $SLURM_NNODES \
    --num_processes $((SLURM_NNODES * SLURM_GPUS_ON_NODE)) \
    --main_process_ip $MASTER_ADDR \
    --machine_rank \$SLURM_PROCID \
    --role \$(hostname -s): --tee 3"
export CMD="train.py --model_name_or_path Qwen/Qwen3-8B --max_length 4096 --per_device_train_batch_size 2"
srun --wait=60 --jobid $SLURM_JOB_ID bash -c "$LAUNCHER $CMD" 2>&1 | tee -a log.txt
