#!/bin/bash
# sbatch several_nodes.sbatch DATA WEIGHTS STORE, with the conda environment active.
# All three paths, and the folder that you submit from, must be on a file system that every node sees.
# If the job is preempted or nears its time limit, it goes back into the queue and then resumes.
#SBATCH --job-name=eclad
#SBATCH --nodes=4
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=96
#SBATCH --mem=128G
#SBATCH --time=02:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
set -euo pipefail

private=$(mktemp -d "$PWD/scheduler-$SLURM_JOB_ID-XXXXXX") # Only you can read it.
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf "$private"' EXIT

# Dask runs any code that it is sent. With TLS, it talks only to those who hold this job's key.
key="$private/key.pem" certificate="$private/certificate.pem"
openssl req -x509 -newkey rsa:3072 -nodes -days 30 -subj /CN=eclad \
    -keyout "$key" -out "$certificate" 2>/dev/null
export DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=True
export DASK_DISTRIBUTED__COMM__TLS__CA_FILE="$certificate"
for role in SCHEDULER WORKER CLIENT; do
    export "DASK_DISTRIBUTED__COMM__TLS__${role}__CERT=$certificate"
    export "DASK_DISTRIBUTED__COMM__TLS__${role}__KEY=$key"
done

scheduler_file="$private/scheduler.json"
dask scheduler --scheduler-file "$scheduler_file" --protocol tls --port 0 \
    --dashboard-address 127.0.0.1:0 &
scheduler=$!
deadline=$((SECONDS + 300))
until [ -s "$scheduler_file" ]; do
    if ! kill -0 "$scheduler" 2>/dev/null || ((SECONDS > deadline)); then
        echo "The dask scheduler did not start. See its messages above." >&2
        exit 3
    fi
    sleep 1
done

# Four threads let a worker decode and write while its GPU computes. Not every Slurm version hands
# the job's --cpus-per-task on to srun.
srun --export=ALL --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    dask cuda worker --scheduler-file "$scheduler_file" --protocol tls --nthreads 4 \
    --memory-limit 0 --death-timeout 120 --dashboard-address 127.0.0.1:0 &

eclad check "$1" --model resnet18 --weights "$2" --out "$3" --device cuda --json \
    --scheduler "$scheduler_file" --workers $((SLURM_JOB_NUM_NODES * 8)) &
eclad=$!
trap 'kill "$eclad"; wait "$eclad" || true; exit 143' TERM
# --requeue alone does not cover the time limit.
trap 'kill "$eclad"; wait "$eclad" || true; scontrol requeue "$SLURM_JOB_ID"; exit 143' USR1
wait "$eclad"
