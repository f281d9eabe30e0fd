#!/bin/bash
# Trains on every GPU of a SLURM job, and goes back into the queue until the run is finished:
#
#   sbatch --nodes=2 --gpus-per-node=8 --time=24:00:00 examples/train.sbatch RUN_FOLDER RECIPE [key=value ...]
#
# Submit it from an environment that has Etude. PROCESSES_PER_NODE=2 trains on CPUs instead.
#
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@300
set -u
run=$1
shift
summary=$run/summary.json
started=$(date +%s)
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# Pre-emption and scancel send SIGTERM. The processes save; whether the job runs again is SLURM's choice.
terminated=no
trap 'terminated=yes' TERM

srun torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${PROCESSES_PER_NODE:-gpu}" \
    --rdzv-backend=c10d --rdzv-endpoint="$first_node:$((20000 + SLURM_JOB_ID % 10000))" --rdzv-id="$SLURM_JOB_ID" \
    --max-restarts=3 --signals-to-handle=SIGTERM,SIGINT,SIGUSR1 --shutdown-timeout=280 \
    -m etude train "$@" out="$run"
status=$?

# torchrun reports any signal as a failure, so the run's own word decides, if it is from this attempt.
if [[ $terminated == no && -f $summary && $(date -r "$summary" +%s) -ge $started ]] &&
    grep -Eq '"reason": "(signal|max_minutes)"' "$summary"; then
    scontrol requeue "$SLURM_JOB_ID"
    exit
fi
exit $status
