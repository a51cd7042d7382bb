"""The per-pixel steps on a CPU, through the loops of cpu_kernels.py."""

from collections.abc import Sequence

import numpy as np

from eclad_rapids.lads import cpu_kernels
from eclad_rapids.lads.assignment import NearestCentroid, label_dtype
from eclad_rapids.lads.cpu_kernels import Host
from eclad_rapids.lads.steps import Steps
from eclad_rapids.lads.upsampling import Matrices, layout_of, pair_weights, tap_tables


def _nonzero_taps(matrix: Host, dtype: np.dtype, multiple: int) -> tuple[Host, Host]:
    """Return the columns and values of each row's nonzero entries, (pixel, tap) each."""
    count = np.count_nonzero(matrix, axis=1).max()
    columns = np.argsort(matrix == 0, axis=1, kind="stable")[:, :count]
    return _padded(columns, np.take_along_axis(matrix, columns, axis=1).astype(dtype), multiple)


def _padded(cells: Host, weights: Host, multiple: int) -> tuple[Host, Host]:
    """Add taps of zero weight, up to a multiple of the number that a loop takes at once."""
    padding = [(0, 0)] * (cells.ndim - 1) + [(0, -cells.shape[-1] % multiple)]
    # With unsigned indices, Numba need not allow for negative ones.
    return np.pad(cells, padding).astype(np.uint32), np.pad(weights, padding)


class CpuSteps(Steps):
    """The steps of `Steps`, as fused Numba loops."""

    builds_full_size_maps = False

    def __init__(self, matrices: Sequence[Matrices], n_concepts: int, like: Host) -> None:
        super().__init__(matrices, n_concepts, like)
        along_y, along_x = [m.y for m in matrices], [m.x for m in matrices]
        self._layout = layout_of(matrices)
        self._y, self._x = tap_tables(along_y, like.dtype), tap_tables(along_x, like.dtype)
        # The `assign` loop takes eight taps at once along y, and two along x.
        self._assign_taps = (
            *_nonzero_taps(np.hstack(along_y), like.dtype, 8),
            *_padded(*self._x, 2),
        )
        self._pair_taps = [
            [table for u in layer for table in _nonzero_taps(pair_weights(u), like.dtype, 2)]
            for layer in matrices
        ]
        self._running_sums_x = np.zeros((len(matrices), self.size[1] + 1, self._layout[:, 1].max()))
        for summed, matrix in zip(self._running_sums_x, along_x, strict=True):
            summed[1:, : matrix.shape[1]] = matrix.cumsum(axis=0)

    def assign(self, activations: Sequence[Host], rule: NearestCentroid) -> Host:
        return self._assign(activations, rule)[0]

    def best_scores(self, activations: Sequence[Host], rule: NearestCentroid) -> Host:
        return self._assign(activations, rule)[1]

    def _assign(self, activations: Sequence[Host], rule: NearestCentroid) -> tuple[Host, Host]:
        """Return each pixel's concept and that concept's score, (image, y, x) each."""
        best = np.empty((len(activations[0]), *self.size), self._dtype)
        labels = np.empty(best.shape, label_dtype(self.n_concepts))
        scores = rule.flat_scores(activations)
        cpu_kernels.assign(scores, self._layout, *self._assign_taps, labels, best)
        return labels, best

    def counts(self, labels: Host) -> Host:
        no_maps = np.empty((len(labels), 0, *self.size), self._dtype)
        return self._sums_and_counts(labels, no_maps)[1]

    def lad_sums(self, activations: Sequence[Host], labels: Host) -> Host:
        n_cells = self._layout[:, :2].prod(axis=1).sum()
        shares = np.zeros((len(labels), self.n_concepts, n_cells), self._dtype)
        cpu_kernels.shares(labels, self._layout, *self._y, self._x[0], self._running_sums_x, shares)
        sums = []
        for layer, start in zip(activations, self._layout[:, 2], strict=True):
            n, channels = len(layer), layer.shape[-1]
            sums.append(np.zeros((n, self.n_concepts, channels), self._dtype))
            cpu_kernels.weighted_sums(layer.reshape(n, -1, channels), shares, start, sums[-1])
        return np.concatenate(sums, axis=2).sum(axis=0, dtype=np.float64)

    def map_sums(self, labels: Host, maps: Host) -> Host:
        return self._sums_and_counts(labels, maps)[0].astype(maps.dtype)

    def _sums_and_counts(self, labels: Host, maps: Host) -> tuple[Host, Host]:
        shape = (len(labels), self.n_concepts)
        sums, counts = np.zeros((*shape, maps.shape[1])), np.zeros(shape, np.int64)
        cpu_kernels.run_sums(labels, maps, sums, counts)
        return sums, counts

    def _spread_pairs(self, products: Sequence[Host]) -> Host:
        maps = np.zeros((len(products[0]), *self.size), self._dtype)
        for small, tables in zip(products, self._pair_taps, strict=True):
            cpu_kernels.add_spread(small, *tables, maps)
        return maps

    def _shifted_products(self, layer: Host, gradient: Host, reach: tuple[int, int]) -> Host:
        n, height, width, _ = layer.shape
        ry, rx = reach
        products = np.zeros((n, (2 * ry + 1) * height, (2 * rx + 1) * width), self._dtype)
        cpu_kernels.shifted_products(layer, gradient, ry, rx, products)
        return products

    def _weighted_shifts(self, layer: Host, weights: Host, reach: tuple[int, int]) -> Host:
        totals = np.zeros(layer.shape, self._dtype)
        cpu_kernels.weighted_shifts(layer, weights, *reach, totals)
        return totals
