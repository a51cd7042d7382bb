"""`--precision` sets PyTorch's flags while the network runs, and the store says what ran."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import eclad_rapids as eclad
from eclad_rapids import InputError, RunError, doctor
from eclad_rapids.backend.precision import float32_precision
from eclad_rapids.models.network import Network
from eclad_rapids.models.placement import keep_cudnn_from_recurrent_layers
from tests.faults import disk_full, watching
from tests.helpers import gpu_flags, tiny_net


@pytest.fixture
def flags(monkeypatch):
    """The flags that were in force in each forward and backward pass."""
    seen = set()

    def watch(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: seen.add(gpu_flags()) or original(*a, **k))

    # This trial takes gradients too, before the run has a device.
    monkeypatch.setattr("eclad_rapids.models.wiring._lies_on_image", lambda *_: True)
    watch(Network, "_run")
    watch(torch.autograd, "grad")
    return seen


@pytest.mark.slow
@pytest.mark.simulated_gpu
@pytest.mark.parametrize(
    ("device", "asked", "ran"),
    [
        ("cuda", "auto", "tf32"),
        ("cuda", "tf32", "tf32"),
        ("cuda", "fp32", "fp32"),
        ("cpu", "auto", "fp32"),
    ],
)
def test_the_flags_are_the_runs_whatever_the_caller_set(
    extract, patches, flags, device, asked, ran
):
    with float32_precision("fp32" if ran == "tf32" else "tf32"):
        callers = gpu_flags()
        run = extract(device=device, precision=asked)
        run.explain(tiny_net(), patches, device=device)
        eclad.audit(run, model=tiny_net(), seeds=1, device=device, workers=0)
        assert gpu_flags() == callers
    assert run.settings["precision"] == ran
    assert flags == {("tf32", "tf32") if ran == "tf32" else ("ieee", "ieee")}
    assert "precision" not in [fallback["kind"] for fallback in run.fallbacks]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "reading"),
    [
        ("b.fp32_precision = 'tf32'", "b.cuda.matmul.fp32_precision == 'tf32'"),
        ("b.cudnn.conv.fp32_precision = 'ieee'", "b.cudnn.conv.fp32_precision == 'ieee'"),
        ("b.cudnn.allow_tf32 = False", "not b.cudnn.allow_tf32"),
        ("b.cuda.matmul.allow_tf32 = True", "b.cuda.matmul.allow_tf32"),
        ("pass", "b.cudnn.allow_tf32 and torch.get_float32_matmul_precision() == 'highest'"),
    ],
)
def test_a_caller_may_use_either_family_of_flags(setting, reading):
    """In a process of its own, since the flags cannot be put back to never having been set."""
    source = Path(eclad.__file__).parent / "backend" / "precision.py"
    code = (
        f"import runpy, torch; b = torch.backends; {setting}\n"
        f"with runpy.run_path({str(source)!r})['float32_precision']('fp32'):\n"
        "    assert b.cudnn.conv.fp32_precision == b.cuda.matmul.fp32_precision == 'ieee'\n"
        f"assert {reading}"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_tf32_on_a_cpu_runs_in_fp32_and_says_so(extract):
    run = extract(precision="tf32")
    assert (run.settings["precision"], run.fallbacks[0]["kind"]) == ("fp32", "precision")
    assert extract(precision="tf32", out=run.path).fallbacks == run.fallbacks


@pytest.mark.simulated_gpu
@pytest.mark.parametrize(
    ("first", "second", "kept"), [("cuda", "cpu", "tf32"), ("cpu", "cuda", "fp32")]
)
def test_auto_resumes_on_other_hardware(extract, tmp_path, first, second, kept):
    options = {"out": tmp_path / "run.zarr", "precision": "auto"}
    with watching("fit", 1, disk_full), pytest.raises(RunError):
        extract(device=first, **options)
    with pytest.raises(InputError, match=f"--precision was {kept}, now bf16"):
        extract(device=second, out=options["out"], precision="bf16")
    run = extract(device=second, **options)
    assert run.settings["precision"] == kept
    is_mixed = any("went on in fp32" in fallback["message"] for fallback in run.fallbacks)
    assert is_mixed == (kept == "tf32")


def test_the_rivals_take_all_but_bf16(extract):
    with pytest.raises(InputError, match="bf16 is not available for --method"):
        extract(method="ace", precision="bf16")


def test_a_store_of_the_first_release_has_a_precision_and_no_fallbacks(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "fixtures" / "store-v1.zip", tmp_path / "old")
    run = eclad.open_run(tmp_path / "old")
    assert (run.settings["precision"], run.fallbacks) == ("fp32", [])


@pytest.mark.simulated_gpu
@pytest.mark.slow
def test_doctor_fails_a_gpu_that_rounds_in_fp32(monkeypatch):
    forward = Network.forward

    def rounding_on_the_gpu(network, pixels, **options):
        result = forward(network, pixels, **options)
        if devices[-1] == "cuda":
            for layer in result.activations:
                layer.copy_(layer.half())  # which has TF32's mantissa
        return result

    def extract(*args, **options):
        devices.append(options["device"])
        return eclad.extract(*args, **options)

    devices = []
    monkeypatch.setattr(doctor, "extract", extract)
    monkeypatch.setattr(Network, "forward", rounding_on_the_gpu)
    is_healthy, text, distances = doctor._self_test()
    assert (is_healthy, text.splitlines()[0]) == (False, "Failed in fp32.")
    assert 1e-4 < distances["tf32"]["activation_error"] < 1e-3


def test_recurrent_layers_follow_the_precision_and_do_without_cudnn():
    with float32_precision("tf32"), float32_precision("fp32"):
        assert torch.backends.cudnn.rnn.fp32_precision == "ieee"
    seen = []

    class Watched(torch.nn.GRU):
        def forward(self, x):
            seen.append(torch.backends.cudnn.enabled)
            return super().forward(x)

    keep_cudnn_from_recurrent_layers(layer := Watched(2, 2))
    layer(torch.zeros(3, 2))
    with pytest.raises(RuntimeError):
        layer(torch.zeros(3, 5))
    assert seen == [False, False] and torch.backends.cudnn.enabled
