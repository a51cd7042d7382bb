"""Where in the image each layer's cells really lie.

Resizing assumes that the cells tile the image evenly. Behind padded, strided convolutions they do
not: a ResNet's last cells are centred 15.5 pixels up and left of where that puts them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from eclad_rapids.models.layers import Centres, Layer
from eclad_rapids.models.tracing import probe_input, without_autocast
from eclad_rapids.sources.preprocessing import Preprocessing

_ARGUMENTS = {
    "conv2d": ("input", "weight", "bias", "stride", "padding", "dilation"),
    "max_pool2d": ("input", "kernel_size", "stride", "padding", "dilation"),
    "avg_pool2d": ("input", "kernel_size", "stride", "padding"),
    "pad": ("input", "pad"),
}


def even_centres(size: Sequence[int], grid: Sequence[int]) -> np.ndarray:
    """Return the first centre and the step, each as (y, x), of cells that tile the image."""
    step = np.divide(size, grid)
    return np.array([step / 2, step])


class _Follower(TorchFunctionMode):
    """Follows the cells of each resolution through the paddings, convolutions and poolings."""

    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__()
        self._size = size
        self._known: dict[tuple[int, ...], tuple[float, np.ndarray]] = {}  # with their stride
        self._padded: tuple[Any, np.ndarray] = (None, np.zeros(0))  # the last padded map

    def centres_at(self, grid: tuple[int, ...]) -> np.ndarray:
        return self._known[grid][1] if grid in self._known else even_centres(self._size, grid)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name in _ARGUMENTS and isinstance(result, torch.Tensor) and result.ndim == 4:
            self._follow(dict(zip(_ARGUMENTS[name], args, strict=False)) | (kwargs or {}), result)
        return result

    def _follow(self, given: dict[str, Any], result: torch.Tensor) -> None:
        before, after = tuple(given["input"].shape[2:]), tuple(result.shape[2:])
        is_padded = given["input"] is self._padded[0]
        first, step = self._padded[1] if is_padded else self.centres_at(before)
        if "pad" in given:
            left, top = [*given["pad"], 0, 0][:3:2]
            self._padded = (result, np.array([first - np.array([top, left]) * step, step]))
            return
        kernel = given["weight"].shape[2:] if "weight" in given else given["kernel_size"]
        stride = np.ones(2) * (given.get("stride") or (1 if "weight" in given else kernel))
        # The first step to a resolution sets it, unless that skipped some, as attention's may.
        is_new = after not in self._known or 1 < stride.max() < self._known[after][0]
        padding = given.get("padding", 0)
        if after != before and is_new:
            reach = np.subtract(kernel, 1) * np.array(given.get("dilation", 1)) / 2
            offset = reach - (0 if isinstance(padding, str) else np.array(padding))
            self._known[after] = (stride.max(), np.array([first + offset * step, step * stride]))


def receptive_centres(
    module: nn.Module, preprocessing: Preprocessing, layers: Sequence[Layer]
) -> tuple[Centres, ...]:
    """Return where the centres of each layer's cells lie in the image."""
    inputs, follower = probe_input(module, preprocessing), _Follower(preprocessing.size)
    with torch.no_grad(), without_autocast(inputs), follower:
        module(inputs)
    return tuple(tuple(follower.centres_at(layer.shape[:2]).ravel().tolist()) for layer in layers)


def are_off_the_tiling(
    size: tuple[int, int], layers: Sequence[Layer], centres: Sequence[Centres]
) -> bool:
    """Say whether an even tiling would clearly misplace some cells, as without any padding."""
    for layer, own in zip(layers, centres, strict=True):
        first, step = even_centres(size, layer.shape[:2])
        if (abs(own[:2] - first) > np.maximum(step, 0.03 * np.array(size))).any():
            return True
    return False
