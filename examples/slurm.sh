#!/bin/bash
# One fedrt job on all the nodes and GPUs of an allocation. Submit it from a shared folder:
#
#     sbatch examples/slurm.sh gfl1 data.path=cifar10.npz
#
# A job that Slurm requeues goes on from its last checkpoint, and adds to its log. Two minutes
# before its time limit, it requeues itself.
#SBATCH --job-name=fedrt
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
out=runs/slurm-$SLURM_JOB_ID
# srun hands the environment to every node, and keeps it off the command line.
FEDRT_SECRET=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export FEDRT_SECRET

if [ -f "$out/config.toml" ]; then
  command=(resume "$out")
elif [ "${SLURM_RESTART_COUNT:-0}" -gt 0 ] && [ ! -d "$out" ]; then
  echo "The job was requeued, but $PWD/$out is gone. Submit it from a shared folder." >&2
  exit 2
else
  mkdir -p "$out"
  command=(run "$@" "out=$out")
fi

# A shell runs a trap at once only while it waits for a job in the background.
trap 'scontrol requeue "$SLURM_JOB_ID"' USR1
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" torchrun \
  --nnodes="$SLURM_JOB_NUM_NODES" \
  --nproc-per-node="${RANKS_PER_NODE:-gpu}" \
  --max-restarts=3 \
  --rdzv-backend=c10d \
  --rdzv-id="$SLURM_JOB_ID" \
  --rdzv-endpoint="$first:${PORT:-$((20000 + SLURM_JOB_ID % 10000))}" \
  -m fedrt "${command[@]}" &
wait $!
