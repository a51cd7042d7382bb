"""The per-pixel steps as the CUDA kernels of kernels.cu."""

import math
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any

import numpy as np

from eclad_rapids.backend.arrays import Array, on_device_of
from eclad_rapids.lads.assignment import NearestCentroid, label_dtype
from eclad_rapids.lads.steps import Steps
from eclad_rapids.lads.upsampling import Matrices, layout_of, tap_tables

Launcher = Callable[[str, int, Sequence[Any]], None]
"""Runs a kernel, given its name, the number of threads and the arguments."""

_WARP = 32  # threads, as in kernels.cu
_C_TYPES = {
    "float32": "float",
    "float64": "double",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
}


def source_for(real: str, label: str) -> str:
    """Return the kernels' CUDA source, for the named dtypes of values and of labels."""
    kernels = files(__package__).joinpath("kernels.cu").read_text(encoding="utf-8")
    return f"typedef {_C_TYPES[real]} real;\ntypedef {_C_TYPES[label]} label;\n{kernels}"


def _spans(matrix: np.ndarray) -> np.ndarray:
    """Return, for each cell, the first pixel that reads it and the one past the last."""
    used = matrix != 0
    spans = np.column_stack([used.argmax(axis=0), len(used) - used[::-1].argmax(axis=0)])
    return (spans * used.any(axis=0)[:, None]).astype(np.int32)


class CudaSteps(Steps):
    """The steps of `Steps`, as fused CUDA kernels."""

    builds_full_size_maps = False

    def __init__(
        self,
        matrices: Sequence[Matrices],
        n_concepts: int,
        like: Array,
        compiler: Callable[[str], Launcher],
    ) -> None:
        super().__init__(matrices, n_concepts, like)
        self._label_dtype = label_dtype(n_concepts)
        self._launcher = compiler(source_for(str(like.dtype), self._label_dtype))
        y, x = (tap_tables(axis, like.dtype) for axis in zip(*matrices, strict=True))
        self._taps = (y[0].shape[2], x[0].shape[2])
        self._tables = [on_device_of(table, like) for table in (layout_of(matrices), *y, *x)]
        self._grids = [(m.y.shape[1], m.x.shape[1]) for m in matrices]
        self._adjoints = [
            [
                on_device_of(table, like)
                for u in layer
                for table in (u.astype(like.dtype), _spans(u))
            ]
            for layer in matrices
        ]

    def _launch(self, name: str, threads: int, arrays: Sequence[Array], *sizes: int) -> None:
        """Run a kernel, whose arguments are the number of threads, the arrays and the sizes."""
        # A kernel needs contiguous arrays. Outputs already are, so it never writes to a copy.
        pointers = [self._xp.ascontiguousarray(array) for array in arrays]
        self._launcher(name, threads, [np.int64(threads), *pointers, *map(np.int64, sizes)])

    def assign(self, activations: Sequence[Array], rule: NearestCentroid) -> Array:
        scores = rule.flat_scores(activations)
        labels = self._xp.empty((len(activations[0]), *self.size), dtype=self._label_dtype)
        sizes = (*self.size, len(activations), *self._taps, *scores.shape)
        self._launch("assign", labels.size, [scores, *self._tables, labels], *sizes)
        return labels

    def counts(self, labels: Array) -> Array:
        n, height, width = labels.shape
        columns = self._xp.zeros((n, self.n_concepts, width), dtype="int32")
        self._launch("column_counts", n * width, [labels, columns], height, width, self.n_concepts)
        return self._xp.sum(columns, axis=2, dtype=self._xp.int64)

    def _shares(self, labels: Array) -> list[Array]:
        n, shares = len(labels), []
        for adjoint, grid in zip(self._adjoints, self._grids, strict=True):
            shares.append(self._xp.zeros((n, self.n_concepts, *grid), dtype=self._dtype))
            sizes = (*self.size, *grid, self.n_concepts)
            self._launch("shares", n * math.prod(grid), [labels, *adjoint, shares[-1]], *sizes)
        return shares

    def map_sums(self, labels: Array, maps: Array) -> Array:
        n, n_classes, height, width = maps.shape
        columns = self._xp.zeros((n, self.n_concepts, n_classes, width), dtype=maps.dtype)
        sizes = (height, width, n_classes, self.n_concepts)
        self._launch("column_sums", n * n_classes * width, [labels, maps, columns], *sizes)
        return self._xp.sum(columns, axis=3)

    def _shifted_products(self, layer: Array, gradient: Array, reach: tuple[int, int]) -> Array:
        n, height, width, _ = layer.shape
        ry, rx = reach
        products = self._xp.zeros(
            (n, (2 * ry + 1) * height, (2 * rx + 1) * width), dtype=layer.dtype
        )
        threads = _WARP * n * height * width
        arrays = [layer, gradient, products]
        self._launch("shifted_products", threads, arrays, *layer.shape[1:], *reach)
        return products

    def _weighted_shifts(self, layer: Array, weights: Array, reach: tuple[int, int]) -> Array:
        totals = self._xp.empty(layer.shape, dtype=layer.dtype)
        threads = _WARP * math.prod(layer.shape[:3])
        arrays = [layer, weights, totals]
        self._launch("weighted_shifts", threads, arrays, *layer.shape[1:], *reach)
        return totals
