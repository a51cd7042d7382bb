"""Real worker processes, on loopback."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from distributed import Client, get_worker

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.execution import choosing, cluster
from eclad_rapids.methods.eclad import worker
from tests.helpers import (
    MODEL_FILE,
    assert_same_result,
    eclad_json,
    tiny_net,
    write_patches,
    write_study,
)
from tests.test_fairness import write_concepts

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
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    monkeypatch.setattr(
        cluster.DaskSession,
        "call",
        lambda *a: (addresses.update(listening_addresses()), call(*a))[1],
    )
    options = OPTIONS | {"workers": n_workers, "device": where}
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


def test_validation_runs_on_the_same_workers(tmp_path, client):
    data = eclad.synthesize("isA", tmp_path / "isA", per_class=25, size=48)
    run = eclad.extract(tiny_net(), data, out=tmp_path / "r.zarr", scheduler=client, **OPTIONS)
    there, here = (eclad.validate(run, device="cpu", scheduler=s) for s in (client, None))
    assert there.dst.equals(here.dst)


def test_a_study_spreads_over_the_workers(tmp_path, client):
    study = write_study(tmp_path)
    there, here = (
        eclad.run_study(study, out=tmp_path / name, device="cpu", scheduler=scheduler).cells
        for name, scheduler in (("there", client), ("here", None))
    )
    assert there["error"].isna().all()
    np.testing.assert_allclose(there["ic"], here["ic"], atol=0.01)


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


def test_a_workers_error_reaches_the_caller(extract, own_patches, client):
    (own_patches / "red" / "005.png").write_text("no image")
    with pytest.raises(InputError, match=r"005\.png"):
        extract(data=own_patches, scheduler=client)


def pass_that_kills_a_worker_once(state, block, number, *args):
    marker = state.store.path.with_name("killed")
    if (block, number) == (2, 2) and not marker.exists():
        marker.write_text(get_worker().address)
        os.kill(os.getpid(), signal.SIGKILL)
    return REAL_PASS(state, block, number, *args)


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
    assert (choosing.default_workers("cuda"), choosing.default_workers("cpu")) == (workers, 0)
