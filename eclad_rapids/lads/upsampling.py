"""Upsampling as a linear map, and its adjoint."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from eclad_rapids.backend.arrays import Array, namespace, on_device_of


class Matrices(NamedTuple):
    """One layer's interpolation weights, on the host."""

    y: np.ndarray  # (image height, layer height)
    x: np.ndarray  # (image width, layer width)


def reach(matrix: np.ndarray) -> int:
    """Return how far apart one pixel's cells can be: 0 nearest, 1 bilinear, 3 bicubic."""
    used = matrix != 0
    last = matrix.shape[1] - 1 - used[:, ::-1].argmax(axis=1)
    return int((last - used.argmax(axis=1)).max())


def taps(matrix: np.ndarray, count: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return the cells that each pixel reads along one axis, and their weights: (pixel, tap) each.

    Taps beyond those that the matrix needs repeat the last cell, with no weight.
    """
    needed = reach(matrix) + 1
    first = np.minimum((matrix != 0).argmax(axis=1), matrix.shape[1] - needed)
    # A pixel exactly on a cell reads only that cell, so `first` could otherwise step backwards.
    first = np.minimum.accumulate(first[::-1])[::-1]
    steps = np.arange(count or needed)
    cells = first[:, None] + np.minimum(steps, needed - 1)
    return cells, np.take_along_axis(matrix, cells, axis=1) * (steps < needed)


def tap_tables(matrices: Sequence[np.ndarray], dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Stack all layers' `taps` along one axis, into (layer, pixel, tap) cells and weights."""
    count = max(map(reach, matrices)) + 1
    cells, weights = zip(*(taps(matrix, count) for matrix in matrices), strict=True)
    return np.array(cells, np.int32), np.array(weights, dtype)


def layout_of(matrices: Sequence[Matrices]) -> np.ndarray:
    """Return each layer's height, width, and first cell's place in a row of all layers' cells."""
    grids = np.array([(m.y.shape[1], m.x.shape[1]) for m in matrices])
    areas = grids.prod(axis=1)
    return np.column_stack([grids, areas.cumsum() - areas]).astype(np.int32)


def pair_weights(matrix: np.ndarray) -> np.ndarray:
    """Return the matrix that upsamples the shifted products of two maps along one axis.

    Its entries are `U[p, i] * U[p, i + shift]`, with a run of columns for each shift within reach.
    """
    cells, r = matrix.shape[1], reach(matrix)
    padded = np.pad(matrix, ((0, 0), (r, r)))
    return np.hstack([matrix * padded[:, shift : shift + cells] for shift in range(2 * r + 1)])


class Separable:
    """The linear map `Σ_l Y_l m_l X_lᵀ`, which upsamples one small map per layer and adds them."""

    def __init__(self, matrices: Sequence[Matrices], like: Array) -> None:
        # Side by side, the Y matrices upsample and add all layers in a single product.
        self._y = on_device_of(np.hstack([m.y for m in matrices]), like, like.dtype)
        self._x = [on_device_of(m.x, like, like.dtype) for m in matrices]
        self._edges = np.cumsum([0] + [m.y.shape[1] for m in matrices]).tolist()

    def spread(self, maps: Sequence[Array]) -> Array:
        """Upsample one (..., h, w) array per layer and add them up, into (..., H, W)."""
        xp = namespace(self._y)
        wide = [_flat_matmul(small, x.T) for small, x in zip(maps, self._x, strict=True)]
        return self._y @ xp.concat(wide, axis=-2)

    def gather(self, maps: Array) -> list[Array]:
        """Apply the adjoint of `spread`: from (..., H, W) to one (..., h, w) array per layer."""
        wide = self._y.T @ maps
        spans = zip(self._edges[:-1], self._edges[1:], self._x, strict=True)
        return [_flat_matmul(wide[..., start:stop, :], x) for start, stop, x in spans]


def _flat_matmul(stack: Array, matrix: Array) -> Array:
    """Return `stack @ matrix`, computed as one large product rather than many small ones."""
    xp = namespace(stack)
    flat = xp.reshape(stack, (-1, stack.shape[-1])) @ matrix
    return xp.reshape(flat, (*stack.shape[:-1], matrix.shape[1]))


def densify(native: np.ndarray, matrices: Matrices) -> np.ndarray:
    """Upsample one layer to (image, H, W, channel). Only the lazy dense views call this."""
    y, x = (matrix.astype(native.dtype) for matrix in matrices)
    wide = x @ native
    return (y @ wide.reshape(*wide.shape[:2], -1)).reshape(len(native), len(y), len(x), -1)
