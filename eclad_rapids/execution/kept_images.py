"""The images that stay on a device for the experiments, so that they are decoded only once."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from eclad_rapids._random import Stream, random_generator
from eclad_rapids.backend.device import Device

_BYTES_ON_A_CPU, _SHARE_OF_A_GPU = 2**27, 0.1


def drawing_order(seed: int, images: int | np.ndarray) -> np.ndarray:
    """Return some or all of a run's images in the order in which experiments draw them."""
    return random_generator(seed, Stream.TESTED_IMAGES).permutation(images)


class KeptImages:
    """Keeps the tensors that were used last, such as images by their positions in the run.

    Two jobs in one process can share it. A worker in another process starts with an empty one.
    """

    def __init__(self) -> None:
        self._free: float | None = None
        self._tensors: OrderedDict[Hashable, torch.Tensor] = OrderedDict()
        self._is_early: np.ndarray | None = None
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptImages, ()

    def _free_bytes(self, device: Device) -> float:
        if self._free is None:
            is_gpu = device.kind == "cuda"
            self._free = _SHARE_OF_A_GPU * device.free_bytes() if is_gpu else _BYTES_ON_A_CPU
        return self._free

    def get(self, key: Hashable) -> torch.Tensor | None:
        with self._lock:
            if key in self._tensors:
                self._tensors.move_to_end(key)
            return self._tensors.get(key)

    def keep(self, key: Hashable, tensor: torch.Tensor, device: Device) -> torch.Tensor:
        """Keep and return a copy, which holds on to nothing else. The caller holds the device."""
        copy = tensor.clone()
        with self._lock:
            self._free = self._free_bytes(device)
            if self._tensors.setdefault(key, copy) is copy:
                self._free -= copy.nbytes
            while self._free < 0:
                self._free += self._tensors.popitem(last=False)[1].nbytes
        return copy

    def keep_early_ones(
        self, pixels: torch.Tensor, start: int, n_images: int, seed: int, device: Device
    ) -> None:
        """Keep those of some consecutive images that are drawn so early that all such fit."""
        with self._lock:
            if self._is_early is None:
                count = int(self._free_bytes(device) // pixels[0].nbytes)
                self._is_early = drawing_order(seed, n_images).argsort() < count
        for row in np.flatnonzero(self._is_early[start : start + len(pixels)]).tolist():
            self.keep(start + row, pixels[row], device)
