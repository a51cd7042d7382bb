"""Recognising which of a network's modules give a spatial map."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from eclad_rapids.models.layers import Layer
from eclad_rapids.sources.preprocessing import Preprocessing

_MAX_PREFIX_TOKENS = 16
_MIN_ATTENDED_CELLS = 16  # A smaller map may just have been upsampled.


def main_tensor(output: Any) -> Any:
    """Return a module's main result, without the extras of a tuple, dict or output object."""
    if isinstance(output, Mapping):
        return output.get("logits", next(iter(output.values())) if len(output) == 1 else None)
    if isinstance(output, tuple | list):
        return output[0] if output else None
    return getattr(output, "logits", output)


class _Grid(NamedTuple):
    layout: str
    height: int
    width: int
    channels: int
    trailing: int = 0


class GridFinder:
    """Recognises the grid in each module's output, as the modules of one pass finish."""

    def __init__(self, preprocessing: Preprocessing, batch: int) -> None:
        self._preprocessing = preprocessing
        self._batch = batch
        self._channels_last = False
        self._token_counts: set[int] = set()
        self._grids = WeakTensorKeyDictionary()
        self._among_others: dict[int, _Grid] = {}  # by the number of tokens

    def grid_of(
        self, part: nn.Module, given: Any, output: torch.Tensor, earlier: Sequence[Layer]
    ) -> _Grid | None:
        """Return the grid in a module's output, or None if that is no map. `given` is its input."""
        grid = self._grids.get(output)  # A container returns what its last module did.
        # A block keeps its input's layout, whatever its last weights work in. Permuting has none.
        if grid is None and torch.is_tensor(given) and given.shape == output.shape:
            has_weights = any(True for _ in part.parameters())
            is_block = has_weights and not (isinstance(part, nn.Conv2d) or _reads_last_axis(part))
            grid = self._grids.get(given) if is_block else None
        if (grid := grid or self._find(part, output, earlier)) is not None:
            self._grids[output] = grid
        return grid

    def _find(
        self, part: nn.Module, output: torch.Tensor, earlier: Sequence[Layer]
    ) -> _Grid | None:
        if output.shape[:1] != (self._batch,):
            if output.ndim != 3 or output.shape[1] != self._batch:
                return None
            grid = self._token_grid(output.transpose(0, 1), earlier)
            return None if grid is None else grid._replace(layout="TNC")
        # Where the shape leaves the layout open, the last module with weights settles it.
        if isinstance(part, nn.Conv2d) or _reads_last_axis(part):
            self._channels_last = _reads_last_axis(part)
        shape, size = tuple(output.shape[1:]), self._preprocessing.size
        if len(shape) == 2:
            self._token_counts.add(shape[0])
            return self._token_grid(output, earlier) or _patch_grid(
                part, shape, self._preprocessing
            )
        # A convolutional network's attention has a row and a column for each cell of its map.
        cells = earlier[-1].height * earlier[-1].width if earlier else 0
        if shape[1:] == (cells, cells) and cells > _MIN_ATTENDED_CELLS:
            return None
        if len(shape) == 3 and not _is_attention(shape, self._token_counts, size):
            return _image_grid(shape, size, self._channels_last)
        return None

    def _token_grid(self, tokens: torch.Tensor, earlier: Sequence[Layer]) -> _Grid | None:
        """Find the cells among (image, token, channel) values.

        Learned tokens, such as a class token or a detector's queries, may come before or after
        them. Where they are added, they are the ones that are the same for every image.
        """
        count, channels = tokens.shape[1:]
        if channels == 1:  # A pooling of the tokens gives (image, channel, 1).
            return None
        if count not in self._among_others and earlier:
            height, width, _ = earlier[-1].shape
            varying = (tokens[0] != tokens[1]).any(dim=1).nonzero()[:, 0].tolist()
            is_run = bool(varying) and varying[-1] - varying[0] + 1 == len(varying)
            if is_run and count > len(varying) == height * width:
                self._among_others[count] = _Grid("NTC", height, width, 0, count - 1 - varying[-1])
        if count in self._among_others:
            return self._among_others[count]._replace(channels=channels)
        return _token_grid((count, channels), earlier)


def _reads_last_axis(part: nn.Module) -> bool:
    # A subclass with a forward of its own may move the channels there itself.
    if isinstance(part, nn.LayerNorm) and type(part).forward is nn.LayerNorm.forward:
        return len(part.normalized_shape) == 1
    return isinstance(part, nn.Linear)


def _patch_grid(
    part: nn.Module, shape: tuple[int, ...], preprocessing: Preprocessing
) -> _Grid | None:
    """Recognise a linear layer that reads the image's square patches, one token for each."""
    if not isinstance(part, nn.Linear):
        return None
    side = max(1, math.isqrt(part.in_features // preprocessing.channels))
    height, width = (length // side for length in preprocessing.size)
    reads_patches = part.in_features == side**2 * preprocessing.channels
    if reads_patches and shape[0] == height * width > 1:
        return _Grid("NTC", height, width, shape[1])
    return None


def _is_attention(shape: tuple[int, ...], token_counts: set[int], size: tuple[int, int]) -> bool:
    """Say whether a shape is attention's (head, token, token) or (head, token, channel)."""
    fits_image = abs(shape[1] - shape[2] * size[0] / size[1]) <= 1
    return shape[1] in token_counts and (shape[1] == shape[2] or not fits_image)


def _image_grid(shape: tuple[int, ...], size: tuple[int, int], channels_last: bool) -> _Grid | None:
    """Read a shape as NCHW or NHWC: as hinted, unless the other fits the image much better."""

    def misfit(grid: _Grid) -> float:
        """Return how far the grid is from the image's proportions."""
        return abs(float(np.log(grid[1] * size[1] / (grid[2] * size[0]))))

    nchw = _Grid("NCHW", shape[1], shape[2], shape[0])
    nhwc = _Grid("NHWC", shape[0], shape[1], shape[2])
    hinted, other = (nhwc, nchw) if channels_last else (nchw, nhwc)
    grid = other if misfit(other) + 0.2 < misfit(hinted) else hinted
    return grid if grid[1] * grid[2] > 1 else None


def _token_grid(shape: tuple[int, ...], earlier: Sequence[Layer]) -> _Grid | None:
    """Return the grid of the earlier map that the tokens were cut from. Class tokens may lead."""
    for layer in reversed(earlier):
        if 0 <= shape[0] - layer.height * layer.width <= _MAX_PREFIX_TOKENS:
            return _Grid("NTC", layer.height, layer.width, shape[1])
    if earlier:  # Merging patches halves the grid.
        layer = earlier[-1]
        height, width = (layer.height + 1) // 2, (layer.width + 1) // 2
        if layer.has_tokens and shape[0] == height * width > 1:
            return _Grid("NTC", height, width, shape[1])
    return None


def with_grid(layer: Layer, output: torch.Tensor, grid: torch.Tensor) -> torch.Tensor:
    """Return a new tensor like the module's output, with `grid` in place of its own."""
    if layer.has_tokens:
        axis = int(layer.layout == "NTC")
        cells = layer.height * layer.width
        counts = [output.shape[axis] - cells - layer.trailing, cells, layer.trailing]
        before, _, after = output.split(counts, axis)
        return torch.cat([before, grid.flatten(1, 2).movedim(1, axis), after], dim=axis)
    return torch.empty_like(output).copy_(
        grid.permute(0, 3, 1, 2) if layer.layout == "NCHW" else grid
    )
