"""Real worker processes, on loopback."""

import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import cloudpickle
import numpy as np
import psutil
import pytest
import torch
from distributed import Client, get_worker

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.backend import device, rapids
from eclad_rapids.execution import cluster, dask_session, pool_choice
from eclad_rapids.methods.eclad import first_centroids, worker
from tests.helpers import (
    MODEL_FILE,
    Cramped,
    assert_same_result,
    eclad_json,
    gpu_flags,
    tiny_net,
    write_concepts,
    write_patches,
    write_study,
)

OPTIONS = {"size": 32, "n_concepts": 6, "device": "cpu"}
REAL_PASS = worker.lloyd_pass


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_patches(tmp_path_factory.mktemp("data") / "patches", per_class=70)


@pytest.fixture(scope="module")
def in_process(data, tmp_path_factory):
    return eclad.extract(
        tiny_net(), data, out=tmp_path_factory.mktemp("runs") / "r.zarr", **OPTIONS
    )


def listening_addresses():
    here = psutil.Process()
    sockets = (s for process in (here, *here.children(True)) for s in process.net_connections())
    return {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n_workers", "model", "where"),
    [
        (1, MODEL_FILE, "cpu"),
        (2, tiny_net(), "cpu"),
        pytest.param(1, MODEL_FILE, "cuda", marks=pytest.mark.gpu),
    ],
    ids=["one", "two", "gpu"],
)
def test_workers_give_the_in_process_result(
    data, in_process, tmp_path, monkeypatch, n_workers, model, where
):
    addresses, call = set(), cluster.DaskSession.call
    monkeypatch.setattr(
        cluster.DaskSession,
        "call",
        lambda *a: (addresses.update(listening_addresses()), call(*a))[1],
    )
    options = OPTIONS | {"workers": n_workers, "device": where, "precision": "fp32"}
    run = eclad.extract(model, data, out=tmp_path / "r.zarr", **options)
    assert_same_result(run, in_process)
    assert run.attributes["hardware"] == {"device": where, "workers": n_workers}
    assert addresses == {"127.0.0.1"}
    run.verify()


@pytest.fixture(scope="module")
def scheduler_file(tmp_path_factory):
    """`dask scheduler` and two `dask worker`s, started as a batch script would."""
    path = tmp_path_factory.mktemp("cluster") / "scheduler.json"
    shared = ["--scheduler-file", path, "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
    commands = [["scheduler", "--port", "0"], *[["worker", "--nthreads", "1", "--no-nanny"]] * 2]
    with ExitStack() as stack:
        for arguments in commands:
            process = stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-m", "dask", *arguments, *shared],
                    cwd=Path(__file__).parents[1],
                    env=os.environ | {"OMP_NUM_THREADS": "1"},
                    stderr=subprocess.DEVNULL,
                )
            )
            stack.callback(process.kill)
        with Client(scheduler_file=path, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
        yield path


@pytest.fixture
def client(scheduler_file):
    with Client(scheduler_file=scheduler_file, set_as_default=False) as connected:
        yield connected


@pytest.mark.parametrize("by", ["file", "address"])
@pytest.mark.slow
def test_joining_a_running_cluster(data, in_process, scheduler_file, client, tmp_path, by):
    scheduler = scheduler_file if by == "file" else client.scheduler.address
    options = ("--model", MODEL_FILE, "--size", 32, "--n-concepts", 6, "--device", "cpu")
    document = eclad_json(
        "extract", data, *options, "--scheduler", scheduler, "--out", tmp_path / "r"
    )
    assert document["hardware"]["workers"] == 2
    assert_same_result(eclad.open_run(tmp_path / "r"), in_process)
    plugins = client.run(lambda dask_worker: [n for n in dask_worker.plugins if "eclad" in n])
    assert list(plugins.values()) == [[], []]


@pytest.mark.slow
def test_validation_runs_on_the_same_workers(tmp_path, client):
    data = eclad.synthesize("isA", tmp_path / "isA", per_class=25, size=48)
    run = eclad.extract(tiny_net(), data, out=tmp_path / "r.zarr", scheduler=client, **OPTIONS)
    there, here = (eclad.validate(run, device="cpu", scheduler=s) for s in (client, None))
    assert there.dst.equals(here.dst)


@pytest.mark.slow
def test_a_study_spreads_over_the_workers(tmp_path, client):
    study = write_study(tmp_path)
    there, here = (
        eclad.run_study(study, out=tmp_path / name, device="cpu", scheduler=scheduler).cells
        for name, scheduler in (("there", client), ("here", None))
    )
    assert there["error"].isna().all()
    np.testing.assert_allclose(there["ic"], here["ic"], atol=0.01)


@pytest.mark.slow
def test_consistency_and_fairness_run_on_the_same_workers(patches, tmp_path, client):
    concepts, scores = write_concepts(tmp_path / "concepts"), []
    for name, scheduler in (("there", client), ("here", None)):
        options = {"size": 32, "steps": 4, "device": "cpu", "scheduler": scheduler}
        agreement = eclad.consistency(tiny_net(), patches, out=tmp_path / f"{name}1", **options)
        fairness = eclad.fairness(
            tiny_net(), patches, concepts, out=tmp_path / f"{name}2", **options
        )
        scores.append([agreement.score, agreement.baseline, *fairness.layers["strength"]])
    np.testing.assert_allclose(*scores, rtol=1e-3)


@pytest.mark.slow
def test_a_workers_error_reaches_the_caller(extract, own_patches, client):
    (own_patches / "red" / "005.png").write_text("no image")
    with pytest.raises(InputError, match=r"005\.png"):
        extract(data=own_patches, scheduler=client)


class Fussy(Cramped):
    """Also refuses to run with TF32 allowed, which is PyTorch's default on a worker."""

    def forward(self, inputs):
        assert len(inputs) <= 2 or gpu_flags() == ("ieee", "ieee")  # Trial runs take two images.
        return super().forward(inputs)


@pytest.mark.slow
def test_a_worker_keeps_the_precision_and_its_fallbacks_reach_the_user(extract, client, caplog):
    run = extract(Fussy(), scheduler=client, precision="fp32")
    notice = "Out of memory: going on with batches of 3"
    assert run.fallbacks == [{"kind": "memory", "message": notice}]
    assert caplog.messages.count(notice) == 1
    caplog.clear()
    eclad.audit(run, model=Fussy(), seeds=0, device="cpu", scheduler=client, batch_size=6)
    assert notice in caplog.messages
    assert eclad.open_run(run.path).attributes["audit"]["fallbacks"] == run.fallbacks


def always(_argument):
    return True


@pytest.fixture
def as_cuml_dask(monkeypatch):
    """Makes a function stand in for `cuml.dask` on a pool of CPU workers."""
    monkeypatch.setattr(first_centroids, "_has_several_gpus", lambda pool: pool.size > 1)
    monkeypatch.setattr(first_centroids, "_has_cuml_dask", always)
    monkeypatch.setattr(rapids, "can_drive_cuml_dask", lambda: True)
    return lambda work: monkeypatch.setattr(first_centroids, "_refine_across_gpus", work)


@pytest.mark.slow
def test_cuml_dask_is_finished_to_the_cpus_result(extract, client, as_cuml_dask):
    as_cuml_dask(lambda _session, _plan, _frame, seeds: (seeds, 0))
    run = extract(scheduler=client, max_passes=0)
    assert (run.attributes["clustering"]["sample_backend"], run.fallbacks) == ("cuml.dask", [])
    assert_same_result(run, extract(max_passes=0))


@pytest.mark.slow
def test_a_failure_of_cuml_dask_leaves_one_device(extract, client, as_cuml_dask):
    def fail(*_):
        raise RuntimeError("NCCL_ERROR: unhandled system error")

    as_cuml_dask(fail)
    workers, run = client.nthreads(), extract(scheduler=client)
    assert [fallback["message"] for fallback in run.fallbacks] == [
        "cuml.dask failed (NCCL_ERROR: unhandled system error), so one GPU clustered the sample."
    ]
    assert client.nthreads() == workers
    assert_same_result(run, extract())


@pytest.mark.slow
def test_a_hang_of_cuml_dask_restarts_the_stuck_worker(extract, as_cuml_dask, monkeypatch):
    def hang(session, *_):
        session.client.submit(time.sleep, 10_000, workers=session.workers[:1]).result()

    as_cuml_dask(hang)
    monkeypatch.setattr(first_centroids, "_CUML_DASK_SECONDS", 1)
    monkeypatch.setattr(dask_session, "_GRACE_SECONDS", 2)
    run = extract(workers=2)
    assert "cuml.dask failed (it gave no answer in 1 s)" in run.fallbacks[0]["message"]
    assert_same_result(run, extract())


@pytest.mark.slow
def test_a_job_that_ended_in_cuml_dask_does_not_try_it_again(
    extract, client, as_cuml_dask, tmp_path
):
    def interrupt(*_):
        raise KeyboardInterrupt

    as_cuml_dask(interrupt)
    with pytest.raises(KeyboardInterrupt):
        extract(scheduler=client, out=tmp_path / "run.zarr")
    run = extract(scheduler=client, out=tmp_path / "run.zarr")
    assert "did not finish in an earlier attempt" in run.fallbacks[0]["message"]


def pass_that_kills_a_worker_once(state, block, number, *args):
    marker = state.store.path.with_name("killed")
    if (block, number) == (2, 2) and not marker.exists():
        marker.write_text(get_worker().address)
        os.kill(os.getpid(), signal.SIGKILL)
    return REAL_PASS(state, block, number, *args)


@pytest.mark.slow
def test_a_worker_killed_midway(data, in_process, client, tmp_path, monkeypatch):
    """Keep this last of those that use the cluster: it leaves one worker."""
    monkeypatch.setattr(worker, "lloyd_pass", pass_that_kills_a_worker_once)
    run = eclad.extract(tiny_net(), data, out=tmp_path / "r.zarr", scheduler=client, **OPTIONS)
    assert (tmp_path / "killed").read_text() not in client.nthreads()
    assert_same_result(run, in_process)


def test_a_missing_scheduler_file_is_refused_at_once(extract, tmp_path):
    with pytest.raises(InputError, match="nor a scheduler file"):
        extract(scheduler=tmp_path / "scheduler.json")


@pytest.mark.parametrize(("n_gpus", "workers"), [(1, 0), (8, 8)])
def test_several_gpus_are_all_used_by_default(monkeypatch, n_gpus, workers):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: n_gpus)
    assert (pool_choice.default_workers("cuda"), pool_choice.default_workers("cpu")) == (workers, 0)


@pytest.mark.parametrize(("on_this_socket", "threads"), [(4, 12), (1, 32), (48, 4)])
def test_a_gpu_worker_decodes_on_its_share_of_its_socket(monkeypatch, on_this_socket, threads):
    monkeypatch.setattr(cluster, "cpu_count", lambda: 48)
    monkeypatch.setattr(device, "_own_cores", None)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    sharing = Counter({cluster._core_group(): on_this_socket, "the other socket": 4})
    job = SimpleNamespace(start=lambda _device: "state")
    plugin = cluster._JobPlugin(cloudpickle.dumps(job), "cuda", sharing)
    plugin.setup(None)
    assert (plugin.state(), device.decoding_threads()) == ("state", threads)


@pytest.mark.slow
def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text(
        "from eclad_rapids.execution.pool_choice import open_pool\n"
        "from eclad_rapids.options.shared import WorkerOptions\n"
        "with open_pool(WorkerOptions(device='cpu', workers=1)):\n    pass\n"
    )
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=200)
    assert result.returncode == 1
    assert re.search(r"RunError: The workers did not start.*__main__", result.stderr)
