"""The checks of `eclad doctor`: what is installed, and whether the GPU agrees with the CPU."""

import platform
import shutil
import tempfile
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import nn

from eclad_rapids._fallbacks import collecting_fallbacks
from eclad_rapids._progress import quiet
from eclad_rapids._version import __version__
from eclad_rapids.api.extract import extract
from eclad_rapids.api.results.run import Run
from eclad_rapids.backend import rapids
from eclad_rapids.backend.device import INSTALL_GPU_EXTRA
from eclad_rapids.backend.precision import supports_tf32
from eclad_rapids.clustering.kmeans import backend_for
from eclad_rapids.errors import first_line
from eclad_rapids.execution.pool_choice import default_workers
from eclad_rapids.options.choices import DeviceName
from eclad_rapids.references.files import state_of_references
from eclad_rapids.store.dense import layer_array_name

_MODULES = ("torch", "timm", "transformers", "numpy", "zarr", "sklearn", "distributed")
_GPU_MODULES = {
    "cupy": "CuPy, without which nothing runs on the GPU",
    "cuml": "cuML; the built-in k-means takes its place",
    "cucim": "cuCIM; CuPy's distance transform takes its place",
    "dask_cuda": "dask-cuda, without which a run uses one GPU only",
}
_CONCEPTS = 4


class _Limits(NamedTuple):
    """How far a run on the GPU may be from the CPU's. `labels_equal` is a minimum."""

    activation_error: float
    labels_equal: float
    importance_gap: float

    def allow(self, found: dict[str, Any]) -> bool:
        return (
            found["activation_error"] <= self.activation_error
            and found["labels_equal"] >= self.labels_equal
            and found["importance_gap"] <= self.importance_gap
        )


# TF32 rounds to about 5e-4, so an fp32 run that used it would fail. In TF32 itself, k-means may
# rightly end somewhere else, so only the activations are held to a limit.
_LIMITS = {"fp32": _Limits(3e-5, 0.999, 0.01), "tf32": _Limits(1e-2, 0, 1)}


@dataclass(frozen=True)
class Diagnosis:
    """What `eclad doctor` found."""

    packages: dict[str, str | None]
    gpus: list[str]
    will_use: dict[str, str]
    self_test: str
    advice: list[str]
    healthy: bool
    precisions: dict[str, dict[str, Any]]  # how far the GPU's run in each is from the CPU's


def diagnose() -> Diagnosis:
    """Inspect the installation, and test the GPU if there is one."""
    gpus = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    device = "cuda" if gpus else "cpu"
    missing = [what for module, what in _GPU_MODULES.items() if find_spec(module) is None]
    healthy = True
    self_test = "Not run: there is no GPU."
    precisions: dict[str, dict[str, Any]] = {}
    if gpus:
        advice = [f"Missing: {what}." for what in missing]
        if missing:
            advice.append(f"To install them, run {INSTALL_GPU_EXTRA}.")
        healthy, self_test, precisions = _self_test()
    elif shutil.which("nvidia-smi"):
        advice = [
            f"There is an NVIDIA driver, but PyTorch (CUDA {torch.version.cuda}) sees no GPU. "
            "Check CUDA_VISIBLE_DEVICES, and that `nvidia-smi` shows that CUDA version or later."
        ]
    elif missing:
        advice = [f"Nothing for the CPU. On a GPU node, run {INSTALL_GPU_EXTRA}."]
    else:
        advice = ["The GPU packages are installed. Run `eclad doctor` on a GPU node to test them."]
    workers = default_workers(device)
    uses_cuml_dask = workers > 0 and rapids.has_cuml_dask()
    will_use = {
        "device": ", ".join(gpus) or f"CPU, {torch.get_num_threads()} threads",
        "precision": "tf32" if supports_tf32(device) else "fp32",
        "arrays": "CuPy" if gpus else "NumPy",
        "k-means of the sample": "cuml.dask" if uses_cuml_dask else backend_for(device),
        "distance transform": rapids.distance_library() if gpus else "scipy",
        "references": state_of_references(),
        "workers": f"{workers}, one per GPU" if workers else "this process",
    }
    return Diagnosis(_versions(), gpus, will_use, self_test, advice, healthy, precisions)


def _versions() -> dict[str, str | None]:
    """Return each package's version, or None if it is not installed."""
    distributions = metadata.packages_distributions()
    found: dict[str, str | None] = {
        "eclad-rapids": __version__,
        "python": platform.python_version(),
    }
    for module in (*_MODULES, *_GPU_MODULES):
        name = distributions.get(module, [None])[0]
        if name:
            found[name] = metadata.version(name)
        else:
            found[module] = None
    return found


def _self_test_inputs() -> tuple[nn.Module, torch.utils.data.Dataset[Any]]:
    """Make a smooth model that is wide enough for cuDNN to use TF32, and images for it."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = nn.Sequential(
            nn.Conv2d(3, 64, 3, 2, 1),
            nn.Tanh(),
            nn.Conv2d(64, 64, 3, 2, 1),
            nn.Tanh(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(64, 2),
        )
        images = torch.randn(16, 3, 4, 4).repeat_interleave(12, 2).repeat_interleave(12, 3)
    return model, torch.utils.data.TensorDataset(images, torch.arange(16) % 2)


def _distance(run: Run, reference: Run) -> dict[str, Any]:
    """Measure how far a run is from the CPU's. Rounding may have renumbered its concepts."""
    pairs = reference.read("labels").astype(int) * _CONCEPTS + run.read("labels")
    shared = np.bincount(pairs.ravel(), minlength=_CONCEPTS**2).reshape(_CONCEPTS, -1)
    theirs, ours = linear_sum_assignment(shared, maximize=True)
    importances = [abs(r.read("relative_importance")) for r in (reference, run)]
    wanted, found = (r.read(layer_array_name("lads", r.layers[-1])) for r in (reference, run))
    return {
        "ran_in": run.settings["precision"],
        "activation_error": float(abs(found - wanted).max() / abs(wanted).max()),
        "labels_equal": float(shared[theirs, ours].sum() / shared.sum()),
        "importance_gap": float(abs(importances[0][theirs] - importances[1][ours]).max()),
    }


def _self_test() -> tuple[bool, str, dict[str, dict[str, Any]]]:
    """Run one small extraction on the CPU, and on the GPU in each precision.

    Return whether all agree, a text that says so, and each precision's distance from the CPU.
    """
    model, data = _self_test_inputs()
    try:
        with tempfile.TemporaryDirectory() as folder, quiet(), collecting_fallbacks():

            def run(device: DeviceName, precision: Any) -> Run:
                out = Path(folder, f"{device}-{precision}")
                return extract(
                    model,
                    data,
                    out=out,
                    n_concepts=_CONCEPTS,
                    precision=precision,
                    descriptors="store",
                    device=device,
                    workers=0,
                    test_concepts=False,
                )

            reference = run("cpu", "fp32")
            distances = {name: _distance(run("cuda", name), reference) for name in _LIMITS}
    except Exception as error:  # Whatever goes wrong is the finding.
        return False, f"Failed with {type(error).__name__}: {first_line(error)}.", {}
    failed = [name for name, found in distances.items() if not _LIMITS[name].allow(found)]
    lines = [f"Failed in {' and '.join(failed)}." if failed else "Passed."]
    for name, found in distances.items():
        title = name if found["ran_in"] == name else f"{name}, which ran as {found['ran_in']}"
        lines.append(
            f"{title}: activations differ by {found['activation_error']:.1e} of their largest, "
            f"{found['labels_equal']:.3%} of labels agree, and RI differs by "
            f"{found['importance_gap']:.1e}."
        )
    return not failed, "\n".join(lines), distances
