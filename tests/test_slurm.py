"""The job for several nodes, run with small scripts in place of Slurm's and dask's commands."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

import pytest

JOB = Path(__file__).parents[1] / "examples" / "slurm" / "several_nodes.sbatch"
SLURM = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURM_CPUS_PER_TASK": "96"}


def run_job(folder, job=JOB, **commands):
    for name, body in commands.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    with TemporaryFile("w+") as out, TemporaryFile("w+") as err:
        process = subprocess.Popen(
            ["bash", job, "my data", "weights", "store"],
            cwd=folder,
            env=os.environ | SLURM | {"PATH": f"{folder}:{os.environ['PATH']}"},
            stdout=out,
            stderr=err,
            start_new_session=True,
        )
        try:
            process.wait(180)
        finally:
            # Slurm kills what a job leaves, such as a worker that hangs while it shuts down.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        out.seek(0)
        err.seek(0)
        return subprocess.CompletedProcess(job, process.returncode, out.read(), err.read())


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
    assert result.returncode == 3
    assert "scheduler did not start" in result.stderr


@pytest.mark.parametrize("job", [JOB, JOB.with_name("one_node.sbatch")], ids=["several", "one"])
def test_near_its_time_limit_the_job_stops_eclad_and_then_goes_back_into_the_queue(tmp_path, job):
    run_job(
        tmp_path,
        job,
        dask='echo {} > "$3"; exec sleep 100',
        srun="exec sleep 100",
        scontrol='echo "$@" >> log.txt',
        eclad="trap 'echo stopped >> log.txt; exit 143' TERM; sleep 0.5; kill -USR1 $PPID\n"
        "for _ in $(seq 300); do sleep 0.1; done",
    )
    assert (tmp_path / "log.txt").read_text().splitlines() == ["stopped", "requeue 7"]


CLIENTS = """
import json, sys
from distributed import Client, Security
from eclad_rapids.execution.cluster import join_cluster

file = sys.argv[sys.argv.index("--scheduler") + 1]
with join_cluster(file, "cpu", 1) as pool:
    print("workers:", pool.size)
address = json.load(open(file))["address"]
nothing = dict.fromkeys(("tls_client_cert", "tls_client_key"))
strangers = {
    address: Security(**nothing),
    address.replace("tls", "tcp"): Security(require_encryption=False, **nothing),
}
for target, security in strangers.items():
    try:
        Client(target, security=security, timeout=3)
    except Exception:
        print("refused")
"""


@pytest.mark.slow
def test_the_cluster_takes_work_only_from_those_with_the_jobs_key(tmp_path):
    """Dask is real here, with a CPU worker, and on loopback."""
    (tmp_path / "clients.py").write_text(CLIENTS)
    dask = f"exec {sys.executable} -m dask"
    result = run_job(
        tmp_path,
        dask=f'{dask} "$@" --host 127.0.0.1',
        srun=f'while [ "$1" != worker ]; do shift; done; {dask} "$@" --host 127.0.0.1 --no-nanny',
        eclad=f'exec {sys.executable} clients.py "$@"',
    )
    assert result.stdout.splitlines() == ["workers: 1", "refused", "refused"], result.stderr
