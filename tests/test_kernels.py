"""The fused kernels against the dense oracle."""

import shutil
from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import given

from eclad_rapids._fallbacks import collecting_fallbacks
from eclad_rapids.backend.device import open_device
from eclad_rapids.lads.assignment import NearestCentroid
from eclad_rapids.lads.cuda_kernels import source_for
from eclad_rapids.lads.steps import Steps
from eclad_rapids.methods.eclad.kernels import steps_for
from eclad_rapids.models.interpolation import upsampling_matrices
from tests import oracle
from tests.cuda_on_host import HostCudaDevice, compile_for_host
from tests.helpers import assert_close, assert_matches_oracle, tiny_net
from tests.shared_runs import shared_run
from tests.test_lads import assert_tangents_match, cases

needs_compiler = pytest.mark.skipif(shutil.which("g++") is None, reason="needs g++")


@pytest.fixture(
    scope="module",
    params=[
        "cpu",
        pytest.param("host", marks=needs_compiler),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
def fused_device(request):
    opened = HostCudaDevice() if request.param == "host" else open_device(request.param)
    with closing(opened), opened.computing():
        yield opened


def fused_steps(device, matrices, n_concepts, dtype="float32"):
    steps = steps_for(device, matrices, n_concepts, dtype)
    assert not steps.builds_full_size_maps
    return steps


@given(cases())
def test_every_step(fused_device, case):
    device, concepts = fused_device, range(len(case.centroids))
    steps = fused_steps(device, case.matrices, len(concepts))
    activations = [device.from_host(layer) for layer in case.activations]
    lads, expected = case.dense(case.activations), case.labels
    rule = NearestCentroid.on_device_of(case.centroids, case.scale, activations)
    assert (device.to_host(steps.assign(activations, rule)) == expected.numpy()).mean() >= 0.9999

    labels = device.from_host(expected.numpy().astype(np.uint8))
    masks = torch.stack([expected == j for j in concepts], dim=1).double()
    assert device.to_host(steps.counts(labels)).tolist() == masks.sum(dim=(2, 3)).tolist()
    sums = device.to_host(steps.lad_sums(activations, labels))
    assert_close(sums, torch.einsum("njyx,nyxc->jc", masks, lads), 1e-5)

    maps = torch.stack([oracle.sensitivities(lads, case.dense(g)) for g in case.gradients], dim=1)
    gradients = [device.from_host(layer) for layer in case.gradients[0]]
    assert_close(device.to_host(steps.sensitivities(activations, gradients)), maps[:, 0], 1e-5)
    sums = device.to_host(steps.map_sums(labels, device.from_host(maps.float().numpy())))
    assert_close(sums, torch.einsum("njyx,nkyx->njk", masks, maps), 1e-5)
    assert_tangents_match(device, case, steps)

    squares = steps.squared_distances(activations, case.centroids, case.scale)
    own_centroids = torch.from_numpy(case.centroids)[expected]
    offsets = (lads - own_centroids) * torch.from_numpy(case.scale)
    assert_close(device.to_host(squares), (offsets**2).sum(dim=3), 1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ties_go_to_the_lower_concept_also_past_255(fused_device, dtype):
    activations = [fused_device.from_host(np.array([3, 299.0], dtype).reshape(1, 1, 2, 1))]
    centroids = np.arange(300.0)[:, None]
    centroids[[4, 20]] = 3
    matrices = [upsampling_matrices((1, 2), (1, 2), "nearest", False)]
    steps = fused_steps(fused_device, matrices, 300, dtype)
    labels = steps.assign(
        activations, NearestCentroid.on_device_of(centroids, np.ones(1), activations)
    )
    assert fused_device.to_host(labels).tolist() == [[[3, 299]]]
    assert fused_device.to_host(steps.counts(labels)).nonzero()[1].tolist() == [3, 299]


def faulty(right, wrong):
    class Faulty(HostCudaDevice):
        compiler = staticmethod(lambda source: compile_for_host(source.replace(right, wrong)))

    return Faulty


@needs_compiler
@pytest.mark.parametrize(
    ("right", "wrong", "notice"),
    [
        ("total[k] > best", "total[k] < best", "the labels differ"),
        ("total = 0;\n                    current", "current", "the sums of LADs differ"),
        ("] += 1;", "] = 1;", "the areas differ"),
        ("+=\n                maps", "-=\n maps", "the sums of sensitivities differ"),
        ("step = WARP / 2", "step = WARP / 4", "the sensitivities differ"),
        ("if (weight != 0)", "if (weight > 0.1)", "the tangents differ"),
        ("typedef long long", "nonsense", "non-zero exit status"),
    ],
)
def test_a_faulty_kernel_steps_aside(right, wrong, notice):
    matrices = [upsampling_matrices((n, n), (32, 32), "bilinear", False) for n in (32, 16, 8, 4)]
    with closing(faulty(right, wrong)()) as device, collecting_fallbacks() as fallbacks:
        assert type(steps_for(device, matrices, 4, "float32")) is Steps
    (fallback,) = fallbacks
    assert fallback.kind == "kernel" and notice in fallback.message


@needs_compiler
def test_a_run_with_a_faulty_kernel_is_right_and_says_so(extract, patches, monkeypatch, caplog):
    monkeypatch.setattr("eclad_rapids.backend.device.Device", faulty("] += 1;", "] = 1;"))
    run = extract()
    assert_matches_oracle(run, tiny_net(), patches)
    (fallback,) = run.fallbacks
    assert fallback["kind"] == "kernel"
    assert "the areas differ" in fallback["message"] in caplog.messages


@pytest.mark.parametrize(("real", "label"), [("float32", "uint8"), ("float64", "uint16")])
def test_nvrtc_compiles_the_kernels_for_an_h100(real, label):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    _, program = nvrtc.nvrtcCreateProgram(source_for(real, label).encode(), b"k.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, 1, [b"--gpu-architecture=sm_90"])
    messages = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, messages)
    assert (status, messages.strip(b" \0")) == (nvrtc.nvrtcResult.NVRTC_SUCCESS, b"")
    assert nvrtc.nvrtcGetCUBINSize(program)[1] > 0


@pytest.mark.parametrize("scoring", ["backward", "forward"])
@pytest.mark.slow_after(1)
def test_bf16_is_close_but_not_equal(extract, device_name, scoring):
    full = shared_run(scoring=scoring)
    half = extract(precision="bf16", device=device_name, scoring=scoring, descriptors="store")
    exact, rough = full.read("lads/2"), half.read("lads/2")
    assert rough.dtype == np.float32
    assert 1e-4 < np.abs(exact - rough).max() < 0.05
    sums = [run.read("sensitivity_sum").sum(axis=1) for run in (half, full)]
    assert_close(*sums, 0.05)
