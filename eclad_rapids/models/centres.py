"""Where in the image each layer's cells really lie.

Resizing assumes that the cells tile the image evenly. Behind padded, strided convolutions they do
not: a ResNet's last cells are centred 15.5 pixels up and left of where that puts them.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import nn

from eclad_rapids.models.layers import Centres, Layer
from eclad_rapids.models.tracing import probe_input, without_autocast
from eclad_rapids.sources.preprocessing import Preprocessing


def receptive_centres(
    module: nn.Module, preprocessing: Preprocessing, layers: Sequence[Layer]
) -> tuple[Centres, ...]:
    """Return where the centres of each layer's cells lie in the image.

    They follow from the convolution or pooling that first gives the layer's resolution.
    """
    known: dict[tuple[int, ...], np.ndarray] = {}

    def centres_at(grid: tuple[int, ...]) -> np.ndarray:
        """Return the first centre and the step, each as (y, x). The default is even tiling."""
        step = np.divide(preprocessing.size, grid)
        return known.get(grid, np.array([step / 2, step]))

    def follow(part: Any, arguments: Any, output: Any) -> None:
        before, after = tuple(arguments[0].shape[-2:]), tuple(output.shape[-2:])
        if after != before and after not in known and not isinstance(part.padding, str):
            first, step = centres_at(before)
            reach = np.subtract(part.kernel_size, 1) * getattr(part, "dilation", 1) / 2
            known[after] = np.array([first + (reach - part.padding) * step, step * part.stride])

    inputs = probe_input(module, preprocessing)
    with ExitStack() as hooks, torch.no_grad(), without_autocast(inputs):
        for part in module.modules():
            if isinstance(part, nn.Conv2d | nn.MaxPool2d | nn.AvgPool2d):
                hooks.enter_context(part.register_forward_hook(follow))
        module(inputs)
    return tuple(tuple(centres_at(layer.shape[:2]).ravel().tolist()) for layer in layers)
