"""What only a GPU can show. Most other tests also run on one, through the `device` fixtures."""

from contextlib import closing

import pytest
import timm
import torch

from eclad_rapids.backend import rapids
from eclad_rapids.backend.device import open_device
from eclad_rapids.methods.eclad import worker
from tests.faults import disk_full, watching
from tests.helpers import (
    assert_matches_oracle,
    assert_same_result,
    eclad_json,
    tiny_net,
    write_patches,
)

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def resnet():
    torch.manual_seed(0)
    return timm.create_model("resnet18", num_classes=2, zero_init_last=False).eval()


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    return write_patches(tmp_path_factory.mktemp("data") / "patches", per_class=24, size=224)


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
def test_a_resnet_gives_the_cpus_result(extract, resnet, full_size, options):
    options = {"size": 224, "n_concepts": 10, "descriptors": "recompute", "workers": 0, **options}
    on_gpu = extract(resnet, full_size, device="cuda", **options)
    assert_same_result(on_gpu, extract(resnet, full_size, **options))
    if "clusterer" not in options:
        backend = on_gpu.attributes["clustering"]["sample_backend"]
        assert backend == ("cuml" if rapids.has_cuml() else "built-in")


def test_many_blocks_in_flight_and_a_resume_on_the_cpu(extract, tmp_path):
    data = write_patches(tmp_path / "many", per_class=700)
    expected = extract(data=data)
    assert_same_result(extract(data=data, device="cuda", workers=0, cache_size=0.02), expected)
    with watching("score", 3, disk_full), pytest.raises(RuntimeError):
        extract(data=data, device="cuda", workers=0, out=tmp_path / "moved.zarr")
    assert_same_result(extract(data=data, out=tmp_path / "moved.zarr"), expected)


@pytest.mark.parametrize("task", ["capture", "lloyd_pass", "score"])
@pytest.mark.parametrize("scoring", ["backward", "forward"])
def test_torch_never_stalls_a_block(extract, patches, monkeypatch, task, scoring):
    original = getattr(worker, task)

    def strict(*args):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return original(*args)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(worker, task, strict)
    assert_matches_oracle(extract(device="cuda", workers=0, scoring=scoring), tiny_net(), patches)


def test_a_model_on_the_gpu_stays_there(extract, patches):
    model = tiny_net().cuda()
    for device in ("cuda", "cpu"):
        assert_matches_oracle(extract(model, device=device, workers=0), tiny_net(), patches)
    assert next(model.parameters()).is_cuda


def test_really_running_out_of_memory(extract, resnet, full_size, caplog):
    options = {"size": 224, "device": "cuda", "workers": 0, "descriptors": "recompute"}
    roomy = extract(resnet, full_size, **options)
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 0.5e9
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        cramped = extract(resnet, full_size, **options)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "going on with batches of 24" in caplog.text
    assert_same_result(cramped, roomy)


def test_doctors_self_test():
    assert eclad_json("doctor")["self_test"].startswith("Passed")
