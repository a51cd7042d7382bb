"""The job for several nodes, run with small scripts in place of Slurm's and dask's commands."""

import os
import subprocess
from pathlib import Path

JOB = Path(__file__).parents[1] / "examples" / "slurm" / "several_nodes.sbatch"
SLURM = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURM_CPUS_PER_TASK": "96"}


def run_job(folder, **commands):
    for name, body in commands.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    return subprocess.run(
        ["bash", JOB, "my data", "weights", "store"],
        cwd=folder,
        env=os.environ | SLURM | {"PATH": f"{folder}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
        timeout=60,
    )


def test_workers_get_the_jobs_cores_and_the_job_ends_with_eclads_status(tmp_path):
    result = run_job(
        tmp_path,
        dask='echo {} > "$3"; exec sleep 100',
        srun='echo "$@" > srun.txt; exec sleep 100',
        eclad='until [ -s srun.txt ]; do sleep 0.1; done; printf "%s\\n" "$@"; exit 2',
    )
    assert result.returncode == 2
    assert "--cpus-per-task=96" in (tmp_path / "srun.txt").read_text().split()
    arguments = result.stdout.splitlines()
    assert (arguments[1], arguments[-2:]) == ("my data", ["--workers", "16"])
    assert not list(tmp_path.glob("scheduler-*"))


def test_a_dead_scheduler_ends_the_job(tmp_path):
    result = run_job(tmp_path, dask="exit 1")
    assert result.returncode == 1
    assert "scheduler did not start" in result.stderr
