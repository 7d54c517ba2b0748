#!/usr/bin/env bash
# Written by ckptlaunch:  sbatch job.sbatch [--retries N] SCRIPT ARGS...
# The plan is for 16 x a100-80gb. Choose such nodes with your cluster's partition, constraint or gres.
#SBATCH --job-name=ckptlaunch
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=471040M
#SBATCH --requeue
#SBATCH --signal=B:USR1@1740
#SBATCH --open-mode=append
#SBATCH --partition=train
#SBATCH --time=4:00:00

set -eo pipefail
if [ $# -eq 0 ] || [ -z "${SLURM_JOB_ID-}" ]; then
  echo "usage: sbatch job.sbatch SCRIPT ARGS..." >&2
  exit 2
fi
arguments=("$@")
# SLURM runs a copy of this file, so it is asked where the original is.
submitted=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=//p')
folder=${CKPTLAUNCH_PLAN:-$(dirname -- "${submitted%%.sbatch*}")}
if [ ! -f "$folder/plan.json" ]; then
  echo "No plan.json in $folder. Keep job.sbatch beside it, or set CKPTLAUNCH_PLAN to its folder." >&2
  exit 2
fi
out=$folder/job-$SLURM_JOB_ID

module load cuda

if command -v ckptlaunch >/dev/null; then
  launch=(ckptlaunch run --plan "$folder" --out "$out" --resume)
else
  echo "ckptlaunch is not on PATH, so launch.sh is used: nothing is saved or resumed on preemption." >&2
  # Node names need not resolve, so SLURM is asked for this one's address.
  MASTER_ADDR=$(scontrol show node "$SLURMD_NODENAME" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
  export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
  while [[ ${arguments[0]-} == --* ]]; do  # these are ckptlaunch's own options
    [[ ${arguments[0]} != --retries ]] || arguments=("${arguments[@]:1}")
    arguments=("${arguments[@]:1}")
  done
  launch=(bash -c 'NODE_RANK=$SLURM_NODEID exec bash "$0" "$@"' "$folder/launch.sh")
fi

# SIGUSR1 comes before the time limit and SIGTERM with preemption. On either, a Trainer saves and stops;
# srun, and a task that is still starting, must live through them.
trap 'scancel --signal=USR1 "$SLURM_JOB_ID" || true' USR1
trap : TERM
(
  trap "" USR1 TERM
  exec srun --ntasks-per-node=1 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    --kill-on-bad-exit=0 --wait=300 \
    bash -c 'trap "" USR1; exec "$@"' ckptlaunch "${launch[@]}" "${arguments[@]}"
) &
step=$!
while kill -0 "$step" 2>/dev/null; do
  wait "$step" || true  # a trapped signal ends the wait early
done
status=0
wait "$step" || status=$?

# A job that SLURM is ending itself, by scancel or preemption, is no longer RUNNING.
if grep -qs '"cause": "preempted"' "$out/record.json" &&
  [ "$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T)" = RUNNING ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
