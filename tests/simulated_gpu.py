"""`device="cuda"` on a CPU, so that a GPU test cannot fail for a reason that needs no GPU.

The run has a GPU's four lanes, block sizes, cache and precision settings, and the CUDA kernels
compiled for the host. Its arrays are NumPy's, so this shows nothing about CUDA, CuPy or cuML.
"""

import shutil

import pytest
import torch

from tests.cuda_on_host import HostCudaDevice

REAL_AND_SIMULATED = [
    pytest.param("cuda", marks=pytest.mark.gpu),
    pytest.param("cuda", marks=pytest.mark.simulated_gpu, id="simulated"),
]


class SimulatedGpu(HostCudaDevice):
    kind = "cuda"
    if shutil.which("g++") is None:
        compiler = None


def _workers_must_be_given(device):
    assert device != "cuda", "Give workers=, or this test starts a cluster on a node of 8 GPUs."
    return 0


def simulate(monkeypatch):
    for name, value in {
        "backend.device.CudaDevice": SimulatedGpu,
        "backend.device.choose_torch_device": lambda asked: "cpu" if asked == "cpu" else "cuda",
        "backend.device.find_spec": lambda _name: True,
        "backend.rapids.has_cuml": lambda: False,
        "execution.pool_choice.default_workers": _workers_must_be_given,
    }.items():
        monkeypatch.setattr(f"eclad_rapids.{name}", value)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda _mode: None)
