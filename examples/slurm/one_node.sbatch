#!/bin/bash
# sbatch one_node.sbatch DATA WEIGHTS STORE, with the conda environment active.
# If the job is preempted or nears its time limit, it goes back into the queue and then resumes.
#SBATCH --job-name=eclad
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-gpu=12
#SBATCH --mem=128G
#SBATCH --time=02:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
set -euo pipefail

# It starts one worker per visible GPU. Bash handles signals only if it runs in the background.
eclad check "$1" --model resnet18 --weights "$2" --out "$3" --device cuda --json &
eclad=$!
trap 'kill "$eclad"; wait "$eclad" || true; exit 143' TERM
# --requeue alone does not cover the time limit.
trap 'kill "$eclad"; wait "$eclad" || true; scontrol requeue "$SLURM_JOB_ID"; exit 143' USR1
wait "$eclad"
