"""The per-pixel steps, compiled by Numba. Each releases the GIL and takes a slice of images.

`layout` has a row for each layer: its height, its width, and where its cells start when all
layers' cells are put in one row. `cells` and `weights` are (layer, pixel, tap), along one axis.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np

from eclad_rapids.lads import assignment
from eclad_rapids.lads.steps import Steps
from eclad_rapids.lads.upsampling import Matrices, layout_of, tap_tables

Host = np.ndarray


def _compiled(function: Callable[..., None]) -> Callable[..., None]:
    options: dict[str, Any] = {"nogil": True, "fastmath": {"contract", "reassoc", "nsz"}}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # There is nowhere to write, as in a read-only container.
        return numba.njit(**options)(function)


@_compiled
def _assign(
    scores: Host, layout: Host, rows: Host, wy: Host, columns: Host, wx: Host, labels: Host
) -> None:
    """A layer's row is stretched along x once, and kept for as long as pixels read it."""
    n, n_concepts, _ = scores.shape
    n_layers, height, taps = rows.shape
    width = columns.shape[1]
    stretched = np.empty((n_layers, taps, n_concepts, width), scores.dtype)
    held = np.empty((n_layers, taps), np.int64)
    total, best = np.empty(width, scores.dtype), np.empty(width, scores.dtype)
    winner = np.empty(width, np.int32)
    for image in range(n):
        held[:] = -1
        for y in range(height):
            for layer in range(n_layers):
                for row in rows[layer, y]:
                    if held[layer, row % taps] != row:
                        held[layer, row % taps] = row
                        start = layout[layer, 2] + row * layout[layer, 1]
                        out = stretched[layer, row % taps]
                        out[:] = 0
                        for x in range(width):
                            for tap in range(columns.shape[2]):
                                cell, weight = (
                                    np.uint64(start + columns[layer, x, tap]),
                                    wx[layer, x, tap],
                                )
                                for k in range(n_concepts):
                                    out[k, x] += weight * scores[image, k, cell]
            best[:] = -np.inf
            winner[:] = 0
            for k in range(n_concepts):
                total[:] = 0
                for layer in range(n_layers):
                    for tap in range(taps):
                        weight, slot = wy[layer, y, tap], rows[layer, y, tap] % taps
                        for x in range(width):
                            total[x] += weight * stretched[layer, slot, k, x]
                for x in range(width):
                    winner[x] = k if total[x] > best[x] else winner[x]
                    best[x] = total[x] if total[x] > best[x] else best[x]
            for x in range(width):
                labels[image, y, x] = winner[x]


@_compiled
def _shares(
    labels: Host, layout: Host, rows: Host, wy: Host, columns: Host, summed: Host, shares: Host
) -> None:
    """`Uyᵀ m Ux`. A run of equal labels weighs a cell by a difference of two running sums of Ux."""
    n, height, width = labels.shape
    for image in range(n):
        for y in range(height):
            start = 0
            for stop in range(1, width + 1):
                if stop < width and labels[image, y, stop] == labels[image, y, start]:
                    continue
                out = shares[image, labels[image, y, start]]
                for layer in range(len(layout)):
                    first, last = columns[layer, start, 0], columns[layer, stop - 1, -1]
                    for tap in range(rows.shape[2]):
                        row = layout[layer, 2] + rows[layer, y, tap] * layout[layer, 1]
                        for cell in range(first, last + 1):
                            weight = summed[layer, stop, cell] - summed[layer, start, cell]
                            out[row + cell] += wy[layer, y, tap] * weight
                start = stop


@_compiled
def _run_sums(labels: Host, maps: Host, sums: Host, counts: Host) -> None:
    n, height, width = labels.shape
    for image in range(n):
        for y in range(height):
            start = 0
            for stop in range(1, width + 1):
                concept = labels[image, y, start]
                if stop < width and labels[image, y, stop] == concept:
                    continue
                counts[image, concept] += stop - start
                for k in range(maps.shape[1]):
                    total = 0.0
                    for value in maps[image, k, y, start:stop]:
                        total += value
                    sums[image, concept, k] += total
                start = stop


@_compiled
def _shifted_products(activation: Host, gradient: Host, ry: int, rx: int, products: Host) -> None:
    n, height, width, channels = activation.shape
    for image in range(n):
        for y in range(height):
            for x in range(width):
                for i in range(max(0, y - ry), min(height, y + ry + 1)):
                    for j in range(max(0, x - rx), min(width, x + rx + 1)):
                        total = activation.dtype.type(0)
                        for c in range(channels):
                            total += gradient[image, y, x, c] * activation[image, i, j, c]
                        products[image, (i - y + ry) * height + y, (j - x + rx) * width + x] = total


class CpuSteps(Steps):
    holds_maps = False

    def __init__(self, matrices: Sequence[Matrices], n_concepts: int, like: Host) -> None:
        super().__init__(matrices, n_concepts, like)
        self._layout = layout_of(matrices)
        self._y = tap_tables([m.y for m in matrices], like.dtype)
        self._x = tap_tables([m.x for m in matrices], like.dtype)
        self._size = self.upsampling.linear.size
        self._summed = np.zeros((len(matrices), self._size[1] + 1, self._layout[:, 1].max()))
        for summed, matrix in zip(self._summed, matrices, strict=True):
            summed[1:, : matrix.x.shape[1]] = matrix.x.cumsum(axis=0)

    def assign(self, activations: Sequence[Host], rule: assignment.NearestCentroid) -> Host:
        scores = rule.scores_in_a_row(activations)
        labels = np.empty((len(scores), *self._size), assignment.label_dtype(self.n_concepts))
        _assign(scores, self._layout, *self._y, *self._x, labels)
        return labels

    def counts(self, labels: Host) -> Host:
        return self._sums(labels, np.empty((len(labels), 0, *self._size), self._y[1].dtype))[1]

    def lad_sums(self, activations: Sequence[Host], labels: Host) -> Host:
        n_cells = self._layout[:, :2].prod(axis=1).sum()
        shares = np.zeros((len(labels), self.n_concepts, n_cells), activations[0].dtype)
        _shares(labels, self._layout, *self._y, self._x[0], self._summed, shares)
        return assignment.weighted_sums(activations, np.split(shares, self._layout[1:, 2], axis=2))

    def map_sums(self, labels: Host, maps: Host) -> Host:
        return self._sums(labels, maps)[0].astype(maps.dtype)

    def _sums(self, labels: Host, maps: Host) -> tuple[Host, Host]:
        shape = (len(labels), self.n_concepts)
        sums, counts = np.zeros((*shape, maps.shape[1])), np.zeros(shape, np.int64)
        _run_sums(labels, maps, sums, counts)
        return sums, counts

    def sensitivities(self, activations: Sequence[Host], gradients: Sequence[Host]) -> Host:
        tiles = []
        for a, g, (ry, rx) in zip(activations, gradients, self.upsampling.reaches, strict=True):
            n, height, width, _ = a.shape
            tiles.append(np.zeros((n, (2 * ry + 1) * height, (2 * rx + 1) * width), a.dtype))
            _shifted_products(a, g, ry, rx, tiles[-1])
        return self.upsampling.pairs.spread(tiles)
