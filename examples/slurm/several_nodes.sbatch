#!/bin/bash
# sbatch several_nodes.sbatch DATA WEIGHTS STORE, with the conda environment active.
# All three paths must be on a file system that every node sees.
# Dask runs any code sent to its ports, so use a private network or set up its TLS.
#SBATCH --job-name=eclad
#SBATCH --nodes=4
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=96
#SBATCH --mem=128G
#SBATCH --time=02:00:00
#SBATCH --requeue
set -euo pipefail

scheduler_file="$PWD/scheduler-$SLURM_JOB_ID.json"
rm -f "$scheduler_file" # A requeued job keeps its number.
trap 'kill $(jobs -p) 2>/dev/null || true; rm -f "$scheduler_file"' EXIT

dask scheduler --scheduler-file "$scheduler_file" --port 0 --dashboard-address 127.0.0.1:0 &
scheduler=$!
deadline=$((SECONDS + 300))
until [ -s "$scheduler_file" ]; do
    if ! kill -0 "$scheduler" 2>/dev/null || ((SECONDS > deadline)); then
        echo "The dask scheduler did not start. See its messages above." >&2
        exit 1
    fi
    sleep 1
done

# Four threads let a worker decode and write while its GPU computes. Not every Slurm version hands
# the job's --cpus-per-task on to srun.
srun --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    dask cuda worker --scheduler-file "$scheduler_file" --nthreads 4 --memory-limit 0 \
    --death-timeout 120 &

eclad extract "$1" --model resnet18 --weights "$2" --out "$3" \
    --device cuda --descriptors recompute --json \
    --scheduler "$scheduler_file" --workers $((SLURM_JOB_NUM_NODES * 8))
