#!/bin/bash
# sbatch one_node.sbatch DATA WEIGHTS STORE, with the conda environment active.
# If the job is preempted or runs out of time, the same submission resumes it.
#SBATCH --job-name=eclad
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-gpu=12
#SBATCH --mem=128G
#SBATCH --time=02:00:00
#SBATCH --requeue
set -euo pipefail

# With exec, Slurm's SIGTERM reaches eclad. It starts one worker per visible GPU.
exec eclad extract "$1" --model resnet18 --weights "$2" --out "$3" \
    --device cuda --descriptors recompute --json
