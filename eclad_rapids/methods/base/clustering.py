"""K-means on one device, by the best library that works there."""

from functools import partial

import numpy as np
import torch

from eclad_rapids._fallbacks import report_fallback
from eclad_rapids.backend import rapids
from eclad_rapids.backend.arrays import Array
from eclad_rapids.clustering import kmeans
from eclad_rapids.errors import first_line
from eclad_rapids.execution.batching import Batching


def refine_with_best_library(
    points: Array, start: np.ndarray, tolerance: float, batching: Batching
) -> tuple[np.ndarray, str]:
    """Run k-means from `start`, and return the centroids and the name of the library that ran."""
    device = batching.device
    backend = kmeans.backend_for(device.kind)
    if backend == "cuml":
        try:
            rapids.import_cuml()
            torch.cuda.empty_cache()  # cuML cannot draw on PyTorch's pool.
            with device.computing():
                return kmeans.refine(points, start, tolerance, device, backend), backend
        except Exception as error:  # RAPIDS has many error types, and none need end the run.
            _report_built_in(f"cuML failed ({first_line(error)})")
            backend = "built-in"
    elif backend == "built-in" and device.kind == "cuda":
        _report_built_in("cuML is not installed")
    refine = partial(kmeans.refine, points, start, tolerance, device, backend)
    return batching.retrying(refine), backend


def _report_built_in(cause: str) -> None:
    report_fallback("library", f"{cause}, so the built-in k-means clustered the sample.")
