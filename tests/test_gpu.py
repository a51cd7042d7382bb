"""What only a GPU can show. Most other tests also run on one, through the `device` fixtures.

A test that takes `gpu` also runs on the simulated one, which tries the test's own logic.
"""

from contextlib import closing, contextmanager, nullcontext

import pytest
import timm
import torch
from distributed import Client, LocalCluster

from eclad_rapids import RunError, doctor
from eclad_rapids.backend import rapids
from eclad_rapids.backend.device import open_device
from eclad_rapids.execution.cluster import cluster_options
from eclad_rapids.methods.eclad import worker
from tests.faults import disk_full, watching
from tests.helpers import (
    assert_matches_oracle,
    assert_same_result,
    eclad_json,
    tiny_net,
    write_patches,
)
from tests.simulated_gpu import REAL_AND_SIMULATED
from tests.test_extract import limit_batches

pytestmark = pytest.mark.slow


@pytest.fixture(params=REAL_AND_SIMULATED)
def gpu(request):
    return request.param


@pytest.fixture
def is_real(request):
    return request.node.get_closest_marker("gpu") is not None


@pytest.fixture(scope="module")
def resnet():
    torch.manual_seed(0)
    return timm.create_model("resnet18", num_classes=2, zero_init_last=False).eval()


@pytest.fixture
def large(tmp_path, is_real):
    """Options for 48 images that give a GPU real work. The simulated one is too slow for that."""
    size = 224 if is_real else 64
    data = write_patches(tmp_path / "large", per_class=24, size=size)
    return {"data": data, "size": size, "n_concepts": 10, "descriptors": "recompute"}


@pytest.mark.gpu
def test_dlpack_shares_memory_and_cupy_draws_on_torchs_pool():
    with closing(open_device("cuda")) as device, device.computing():
        tensor = torch.zeros(2**20, device="cuda")
        array = device.from_torch(tensor)
        assert array.data.ptr == tensor.data_ptr() == device.to_torch(array).data_ptr()
        before = torch.cuda.memory_allocated()
        result = array + 1
        assert torch.cuda.memory_allocated() - before == result.nbytes


@pytest.mark.parametrize(
    "options", [{}, {"scoring": "forward"}, {"clusterer": "minibatch"}], ids=str
)
def test_a_resnet_gives_the_cpus_result(extract, resnet, large, gpu, options):
    on_gpu = extract(resnet, device=gpu, **large, **options)
    assert_same_result(on_gpu, extract(resnet, **large, **options))
    assert "kernel" not in [fallback["kind"] for fallback in on_gpu.fallbacks]
    if "clusterer" not in options:
        backend = on_gpu.attributes["clustering"]["sample_backend"]
        assert backend == ("cuml" if rapids.has_cuml() else "built-in")


@pytest.fixture(scope="module")
def five_blocks(tmp_path_factory):
    data = write_patches(tmp_path_factory.mktemp("data") / "patches", per_class=520, size=16)
    return {"data": data, "size": 16, "max_passes": 2, "batch_size": 256}


def test_many_blocks_in_flight_and_a_resume_on_the_cpu(extract, five_blocks, tmp_path, gpu):
    expected = extract(**five_blocks)
    assert_same_result(extract(**five_blocks, device=gpu, cache_size=0.005), expected)
    with watching("score", 2, disk_full), pytest.raises(RunError, match="disk is full"):
        extract(**five_blocks, device=gpu, out=tmp_path / "moved.zarr")
    with watching("score") as calls:
        assert_same_result(extract(**five_blocks, out=tmp_path / "moved.zarr"), expected)
    assert 1 <= len(calls) < expected._stored.plan.n_blocks == 5


@pytest.mark.parametrize(
    "where",
    [pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.two_gpus]), REAL_AND_SIMULATED[1]],
)
def test_two_gpus_give_the_cpus_result(extract, five_blocks, where, is_real):
    if is_real:
        run = extract(**five_blocks, device=where, workers=2)
    else:  # The simulation does not reach other processes.
        with (
            LocalCluster(processes=False, protocol="tcp", **cluster_options(where, 2)) as cluster,
            Client(cluster, set_as_default=False) as client,
        ):
            run = extract(**five_blocks, device=where, scheduler=client)
    assert_same_result(run, extract(**five_blocks))
    assert run.attributes["hardware"] == {"device": "cuda", "workers": 2}
    is_spread = run.attributes["clustering"]["sample_backend"] == "cuml.dask"
    assert is_spread == rapids.has_cuml_dask()
    assert is_spread != any("one GPU clustered" in found["message"] for found in run.fallbacks)


@pytest.mark.parametrize("task", ["capture", "lloyd_pass", "score"])
@pytest.mark.parametrize("scoring", ["backward", "forward"])
def test_torch_never_stalls_a_block(extract, patches, monkeypatch, gpu, task, scoring):
    original, calls = getattr(worker, task), []

    def strict(*args):
        calls.append(args)
        torch.cuda.set_sync_debug_mode("error")
        try:
            return original(*args)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(worker, task, strict)
    run = extract(device=gpu, scoring=scoring)
    assert_matches_oracle(run, tiny_net(), patches)
    assert (
        calls and run._stored.plan.n_blocks == 1
    )  # The mode is global, so lanes would switch it off.


@pytest.mark.gpu
def test_a_model_on_the_gpu_stays_there(extract, patches):
    model = tiny_net().cuda()
    for device in ("cuda", "cpu"):
        assert_matches_oracle(extract(model, device=device), tiny_net(), patches)
    assert next(model.parameters()).is_cuda


@contextmanager
def half_a_gigabyte():
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 0.5e9
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_running_out_of_memory(extract, resnet, large, gpu, is_real, monkeypatch, caplog):
    roomy = extract(resnet, device=gpu, **large)
    if not is_real:
        limit_batches(monkeypatch, 24)
    with half_a_gigabyte() if is_real else nullcontext():
        cramped = extract(resnet, device=gpu, **large)
    assert "going on with batches of 24" in caplog.text
    assert_same_result(cramped, roomy)


def test_doctor_shows_how_far_each_precision_is_from_the_cpu(gpu, is_real, monkeypatch):
    if not is_real:
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "simulated")
        monkeypatch.setattr(doctor, "default_workers", lambda _: 0)
    document = eclad_json("doctor")
    assert document["self_test"].startswith("Passed")
    assert list(document["precisions"]) == ["fp32", "tf32"]
    fp32, tf32 = document["precisions"].values()
    assert tf32["ran_in"] == document["will_use"]["precision"]
    if is_real and tf32["ran_in"] == "tf32":
        assert tf32["activation_error"] > 3 * fp32["activation_error"]
