#!/bin/bash
# Trains on every GPU of a SLURM job, and goes back into the queue until the run is finished:
#
#   sbatch --nodes=2 --gpus-per-node=8 --time=24:00:00 examples/train.sbatch RUN_FOLDER RECIPE [key=value ...]
#
# Submit it from an environment that has Etude. PROCESSES_PER_NODE=2 trains on CPUs instead.
#
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -u
run=$1
shift
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# The time that the processes get to save after a signal. PyTorch 2.11 ignores this, and gives them 30 seconds;
# it would refuse the flag that says the same.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=240
srun torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${PROCESSES_PER_NODE:-gpu}" \
    --rdzv-backend=c10d --rdzv-endpoint="$first_node:$((20000 + SLURM_JOB_ID % 10000))" --rdzv-id="$SLURM_JOB_ID" \
    --max-restarts=3 --signals-to-handle=SIGTERM,SIGINT,SIGUSR1 \
    -m etude train "$@" out="$run" &
step=$!

out_of_time=no
trap 'out_of_time=yes; kill -USR1 $step' USR1
# Pre-emption and scancel signal the processes too. Whether the job then runs again is SLURM's choice.
trap : TERM

# A signal ends a wait early.
until wait $step; status=$?; ! kill -0 $step 2>/dev/null; do :; done

if [[ $out_of_time == no ]]; then
    exit $status
fi
# torchrun reports any signal as a failure, so the run's own word decides.
grep -qs '"status": "finished"' "$run/summary.json" || scontrol requeue "$SLURM_JOB_ID"
