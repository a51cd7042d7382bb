"""Many images in one call of a distance transform, or of a search for connected parts.

The GPU libraries have no batch axis, and for a single small image they spend their time launching
kernels.
"""

import math
from collections.abc import Callable

from eclad_rapids.backend.arrays import Array, namespace, zeros_on_device_of


def parts_by_strip(masks: Array, label: Callable[[Array], Array]) -> Array:
    """Number the connected parts of (mask, y, x) masks from 1, with no number in two masks.

    The masks are laid one below the other, with an empty row between them.
    """
    xp = namespace(masks)
    count, height, width = masks.shape
    strip = zeros_on_device_of((count, height + 1, width), masks)
    strip[:, :height, :] = masks
    return xp.reshape(label(xp.reshape(strip, (-1, width))), strip.shape)[:, :height, :]


def distances_by_mosaic(
    masks: Array, transform: Callable[[Array], Array], max_side: int = 8192
) -> Array:
    """Return each pixel's distance to the nearest pixel of its mask, (mask, y, x).

    The masks become tiles of one image. The gaps are a tile's diagonal wide, so no pixel is nearer
    to a neighbour's mask than to its own, provided that its own is not empty. The result is exact.
    """
    xp = namespace(masks)
    count, height, width = masks.shape
    gap = math.ceil(math.hypot(height, width))
    pitch_y, pitch_x = height + gap, width + gap
    per_mosaic = max(1, max_side // pitch_y) * max(1, max_side // pitch_x)
    parts = []
    for start in range(0, count, per_mosaic):
        n = min(per_mosaic, count - start)
        # The libraries pad to a square, so aim for one.
        columns = min(n, math.ceil(math.sqrt(n * pitch_y / pitch_x)))
        rows = math.ceil(n / columns)
        tiles = zeros_on_device_of((rows * columns, height, width), masks)
        tiles[:n, ...] = masks[start : start + n, ...]
        mosaic = zeros_on_device_of((rows, pitch_y, columns, pitch_x), masks)
        tiles = xp.reshape(tiles, (rows, columns, height, width))
        mosaic[:, :height, :, :width] = xp.permute_dims(tiles, (0, 2, 1, 3))
        distances = transform(~xp.reshape(mosaic, (rows * pitch_y, columns * pitch_x)))
        inside = xp.reshape(distances, mosaic.shape)[:, :height, :, :width]
        parts.append(
            xp.reshape(xp.permute_dims(inside, (0, 2, 1, 3)), (-1, height, width))[:n, ...]
        )
    return xp.concat(parts)
