"""Small tensors that depend only on a shape, which are made once and then stay on the device."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache

import numpy as np
from scipy import ndimage

from eclad_rapids._lazy import torch


@lru_cache(maxsize=64)
def constant(
    make: Callable[..., torch.Tensor], device: torch.device, *args: Hashable
) -> torch.Tensor:
    """Return `make(*args)` on a device. It is made on the host, so all devices get the same."""
    with torch.inference_mode(False):
        return make(*args).to(device, non_blocking=True)


def _gaussian_matrix(length: int, sigma: float) -> torch.Tensor:
    return torch.from_numpy(ndimage.gaussian_filter1d(np.eye(length), sigma, axis=0)).float()


def blurred(planes: torch.Tensor, sigma: float) -> torch.Tensor:
    """Blur float32 (..., y, x) planes as SciPy's `gaussian_filter` does, by two matrix products."""
    down, across = (constant(_gaussian_matrix, planes.device, n, sigma) for n in planes.shape[-2:])
    return down @ (planes @ across.T)
