"""What `eclad doctor` finds."""

import platform
import shutil
import tempfile
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import nn

from eclad_rapids._progress import quiet
from eclad_rapids._version import __version__
from eclad_rapids.backend import rapids
from eclad_rapids.backend.device import INSTALL_GPU_EXTRA, full_precision
from eclad_rapids.clustering.kmeans import backend_for
from eclad_rapids.errors import first_line
from eclad_rapids.execution.choosing import default_workers
from eclad_rapids.methods.extraction import extract

_MODULES = ("torch", "timm", "numpy", "zarr", "sklearn", "distributed")
_GPU_MODULES = {
    "cupy": "CuPy, without which nothing runs on the GPU",
    "cuml": "cuML; the built-in k-means takes its place",
    "cucim": "cuCIM; CuPy's distance transform takes its place",
    "dask_cuda": "dask-cuda, without which a run uses one GPU only",
}
_MIN_AGREEMENT, _MAX_IMPORTANCE_GAP = 0.999, 0.01


@dataclass(frozen=True)
class Diagnosis:
    packages: dict[str, str | None]
    gpus: list[str]
    will_use: dict[str, str]
    self_test: str
    advice: list[str]
    healthy: bool


def diagnose() -> Diagnosis:
    gpus = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    device = "cuda" if gpus else "cpu"
    missing = [what for module, what in _GPU_MODULES.items() if find_spec(module) is None]
    healthy, self_test = True, "Not run: there is no GPU."
    if gpus:
        advice = [f"Missing: {what}." for what in missing]
        advice += [f"To install them, run {INSTALL_GPU_EXTRA}."] * bool(missing)
        healthy, self_test = _self_test()
    elif shutil.which("nvidia-smi"):
        advice = [
            f"There is an NVIDIA driver, but PyTorch (CUDA {torch.version.cuda}) sees no GPU. "
            "Check CUDA_VISIBLE_DEVICES, and that `nvidia-smi` shows that CUDA version or later."
        ]
    else:
        advice = [f"Nothing for the CPU. On a GPU node, run {INSTALL_GPU_EXTRA}."]
    workers = default_workers(device)
    spread = workers and rapids.has_cuml_dask()
    will_use = {
        "device": ", ".join(gpus) or f"CPU, {torch.get_num_threads()} threads",
        "arrays": "CuPy" if gpus else "NumPy",
        "k-means of the sample": "cuml.dask" if spread else backend_for(device),
        "distance transform": rapids.distance_library() if gpus else "scipy",
        "workers": f"{workers}, one per GPU" if workers else "this process",
    }
    return Diagnosis(_versions(), gpus, will_use, self_test, advice, healthy)


def _versions() -> dict[str, str | None]:
    distributions = metadata.packages_distributions()
    found: dict[str, str | None] = {
        "eclad-rapids": __version__,
        "python": platform.python_version(),
    }
    for module in (*_MODULES, *_GPU_MODULES):
        name = distributions.get(module, [None])[0]
        found[name or module] = name and metadata.version(name)
    return found


def _self_test() -> tuple[bool, str]:
    """One small extraction on each device."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = nn.Sequential(
            *(nn.Conv2d(3, 8, 3, 2, 1), nn.Tanh(), nn.Conv2d(8, 16, 3, 2, 1), nn.Tanh()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 2)),
        )
        images = torch.randn(16, 3, 4, 4).repeat_interleave(12, 2).repeat_interleave(12, 3)
    data = torch.utils.data.TensorDataset(images, torch.arange(16) % 2)
    try:
        with tempfile.TemporaryDirectory() as folder, full_precision(), quiet():
            cpu, gpu = (
                extract(model, data, out=Path(folder, kind), n_concepts=4, device=kind, workers=0)
                for kind in ("cpu", "cuda")
            )
            agreement = (cpu.read("labels") == gpu.read("labels")).mean()
            gap = np.abs(cpu.read("relative_importance") - gpu.read("relative_importance")).max()
    except Exception as error:  # Whatever goes wrong is the finding.
        return False, f"Failed with {type(error).__name__}: {first_line(error)}."
    passed = bool(agreement >= _MIN_AGREEMENT and gap <= _MAX_IMPORTANCE_GAP)
    verdict = "Passed" if passed else "Failed"
    return passed, f"{verdict}: {agreement:.3%} of labels agree, and RI differs by {gap:.1e}."
