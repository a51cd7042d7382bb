"""The loops of the per-pixel steps, compiled by Numba. Each releases the GIL.

`layout` has a row for each layer: its height, its width, and where its cells start when all
layers' cells are put in one row. `rows` and `columns` are the cells that each pixel reads along
y and x, and `wy` and `wx` their weights: (layer, pixel, tap) each, unless stated otherwise.
Each loop writes its results into its last arguments.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

Host = np.ndarray


def _compiled(function: Callable[..., None]) -> Callable[..., None]:
    """Compile a function with Numba, and cache the result on disk if that is possible."""
    options: dict[str, Any] = {"nogil": True, "fastmath": {"contract", "reassoc", "nsz"}}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # There is nowhere to write, as in a read-only container.
        return numba.njit(**options)(function)


@_compiled
def assign(
    scores: Host,
    layout: Host,
    rows: Host,
    wy: Host,
    columns: Host,
    wx: Host,
    labels: Host,
    best: Host,
) -> None:
    """Fill in each pixel's label and best score, from (concept, cell) scores.

    One concept's maps are stretched along x into `wide`, which is small enough for the CPU's cache.
    `rows` and `wy` are (y, tap), over the rows of all layers in `wide`. Taps are written out, two
    along x and eight along y, since the compiler vectorises only innermost loops.
    """
    n, height, width = labels.shape
    wide = np.empty((layout[:, 0].sum(), width), scores.dtype)
    winner, carried = np.empty((height, width), np.int32), np.zeros(width, scores.dtype)
    zero = scores.dtype.type(0)
    for image in range(n):
        winner[:] = 0
        best[image] = -np.inf
        for concept in range(len(scores)):
            top = 0
            for layer in range(len(layout)):
                h, w = layout[layer, 0], layout[layer, 1]
                start = n * layout[layer, 2] + image * h * w
                small = scores[concept, start : start + h * w].reshape(h, w)
                target, top = wide[top : top + h], top + h
                for tap in range(0, columns.shape[2], 2):
                    for x in range(width):
                        c0, c1 = columns[layer, x, tap], columns[layer, x, tap + 1]
                        w0, w1 = wx[layer, x, tap], wx[layer, x, tap + 1]
                        for row in range(h):
                            part = w0 * small[row, c0] + w1 * small[row, c1]
                            target[row, x] = target[row, x] + part if tap else part
            for y in range(height):
                for tap in range(0, rows.shape[1], 8):
                    r0, r1, r2, r3, r4, r5, r6, r7 = rows[y, tap : tap + 8]
                    w0, w1, w2, w3, w4, w5, w6, w7 = wy[y, tap : tap + 8]
                    is_whole = tap + 8 == rows.shape[1]
                    for x in range(width):
                        total = carried[x] + w0 * wide[r0, x] + w1 * wide[r1, x]
                        total += w2 * wide[r2, x] + w3 * wide[r3, x] + w4 * wide[r4, x]
                        total += w5 * wide[r5, x] + w6 * wide[r6, x] + w7 * wide[r7, x]
                        leader, lead = winner[y, x], best[image, y, x]
                        wins = is_whole & (total > lead)
                        winner[y, x] = concept if wins else leader
                        best[image, y, x] = total if wins else lead
                        carried[x] = zero if is_whole else total
        for y in range(height):
            for x in range(width):
                labels[image, y, x] = winner[y, x]


@_compiled
def shares(
    labels: Host, layout: Host, rows: Host, wy: Host, columns: Host, summed: Host, found: Host
) -> None:
    """Add each cell's weight under each concept's mask, `Uyᵀ m Ux`, to `found`.

    `found` is (image, concept, cell), and `summed` holds the running sums of Ux. A run of equal
    labels in a row weighs a cell by the difference of two of those sums.
    """
    n, height, width = labels.shape
    for image in range(n):
        for y in range(height):
            start = 0
            for stop in range(1, width + 1):
                if stop < width and labels[image, y, stop] == labels[image, y, start]:
                    continue
                out = found[image, labels[image, y, start]]
                for layer in range(len(layout)):
                    first, last = columns[layer, start, 0], columns[layer, stop - 1, -1]
                    for tap in range(rows.shape[2]):
                        row = layout[layer, 2] + rows[layer, y, tap] * layout[layer, 1]
                        for cell in range(first, last + 1):
                            weight = summed[layer, stop, cell] - summed[layer, start, cell]
                            out[row + cell] += wy[layer, y, tap] * weight
                start = stop


@_compiled
def weighted_sums(cells: Host, weights: Host, start: int, sums: Host) -> None:
    """Add one layer's (image, cell, channel) values to (image, concept, channel) sums.

    The layer's weights begin at `start` in (image, concept, cell).
    """
    for image in range(len(cells)):
        for concept in range(weights.shape[1]):
            own = weights[image, concept, start : start + cells.shape[1]]
            for cell in range(len(own)):
                weight = own[cell]
                if weight != 0:  # A cell feeds few concepts.
                    for c in range(cells.shape[2]):
                        sums[image, concept, c] += weight * cells[image, cell, c]


@_compiled
def run_sums(labels: Host, maps: Host, sums: Host, counts: Host) -> None:
    """Add each concept's sums of (image, class, y, x) maps to `sums`, and its area to `counts`."""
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
def shifted_products(activation: Host, gradient: Host, ry: int, rx: int, products: Host) -> None:
    """Write the result of `Steps._shifted_products` into `products`, which starts at zero."""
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


@_compiled
def weighted_shifts(activation: Host, weights: Host, ry: int, rx: int, totals: Host) -> None:
    """Add the result of `Steps._weighted_shifts` to `totals`."""
    n, height, width, channels = activation.shape
    for image in range(n):
        for y in range(height):
            for x in range(width):
                total = totals[image, y, x]
                for i in range(max(0, y - ry), min(height, y + ry + 1)):
                    for j in range(max(0, x - rx), min(width, x + rx + 1)):
                        weight = weights[image, (i - y + ry) * height + y, (j - x + rx) * width + x]
                        if weight != 0:  # Most cells lie outside a concept's mask.
                            for c in range(channels):
                                total[c] += weight * activation[image, i, j, c]


@_compiled
def add_spread(small: Host, rows: Host, wy: Host, columns: Host, wx: Host, maps: Host) -> None:
    """Add `Y m Xᵀ` to the maps, given the nonzero entries of Y and X as (pixel, tap) tables."""
    n, height, width = maps.shape
    wide = np.empty((small.shape[1], width), maps.dtype)
    for image in range(n):
        wide[:] = 0
        for x in range(width):
            for tap in range(0, columns.shape[1], 2):
                c0, c1, w0, w1 = columns[x, tap], columns[x, tap + 1], wx[x, tap], wx[x, tap + 1]
                for row in range(len(wide)):
                    wide[row, x] += w0 * small[image, row, c0] + w1 * small[image, row, c1]
        for y in range(height):
            for tap in range(0, rows.shape[1], 2):
                r0, r1, w0, w1 = rows[y, tap], rows[y, tap + 1], wy[y, tap], wy[y, tap + 1]
                for x in range(width):
                    maps[image, y, x] += w0 * wide[r0, x] + w1 * wide[r1, x]
