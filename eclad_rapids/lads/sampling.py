"""The LADs of chosen pixels, interpolated one by one."""

from collections.abc import Sequence

import numpy as np

from eclad_rapids.backend.arrays import Array, namespace, on_device_of
from eclad_rapids.lads.upsampling import Matrices, taps


def sample_lads(
    activations: Sequence[Array], matrices: Sequence[Matrices], positions: np.ndarray
) -> Array:
    """Return the LADs at the (image, y, x) rows of `positions`, as (pixel, channel)."""
    xp = namespace(activations[0])
    image, y, x = positions.T
    parts = []
    for layer, matrix in zip(activations, matrices, strict=True):
        _, height, width, channels = layer.shape
        rows, row_weights = (table[y] for table in taps(matrix.y))
        columns, column_weights = (table[x] for table in taps(matrix.x))
        cells = (image[:, None] * height + rows)[:, :, None] * width + columns[:, None, :]
        weights = row_weights[:, :, None] * column_weights[:, None, :]
        shape = (len(positions), rows.shape[1] * columns.shape[1])
        read = xp.take(
            xp.reshape(layer, (-1, channels)), on_device_of(cells.ravel(), layer), axis=0
        )
        weights = on_device_of(weights.reshape(shape)[:, None], layer, layer.dtype)
        parts.append((weights @ xp.reshape(read, (*shape, channels)))[:, 0, :])
    return xp.concat(parts, axis=1)
