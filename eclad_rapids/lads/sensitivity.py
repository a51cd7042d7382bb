"""Pixel sensitivities (Eq. 4) and their sums under masks.

The product of two upsampled maps is not the upsampled product. At pixel p it is
`Σ_ij w_pi w_pj g_i·a_j` over the cells i and j that p reads, and those lie within a small reach of
each other. So it takes the products of g with a few shifted copies of a, at native resolution.
"""

from eclad_rapids.backend.arrays import Array, namespace, row_products, zeros_on_device_of


def _shifted(layer: Array, reach: tuple[int, int]) -> list[list[Array]]:
    """Return views of the layer moved by every (dy, dx) within reach, zero beyond its border."""
    n, height, width, channels = layer.shape
    ry, rx = reach
    padded = zeros_on_device_of((n, height + 2 * ry, width + 2 * rx, channels), layer)
    padded[:, ry : ry + height, rx : rx + width, :] = layer
    return [
        [padded[:, dy : dy + height, dx : dx + width, :] for dx in range(2 * rx + 1)]
        for dy in range(2 * ry + 1)
    ]


def shifted_products(activation: Array, gradient: Array, reach: tuple[int, int]) -> Array:
    """Return `g·a` for every shift of `a`, tiled into (image, shifts × y, shifts × x)."""
    xp = namespace(activation)
    rows = [
        xp.concat([row_products(gradient, moved) for moved in row], axis=2)
        for row in _shifted(activation, reach)
    ]
    return xp.concat(rows, axis=1)


def weighted_shifts(activation: Array, weights: Array, reach: tuple[int, int]) -> Array:
    """Add up the shifts of `a`, by weights that are tiled as `shifted_products` tiles its own."""
    _, height, width, _ = activation.shape
    total = namespace(activation).zeros_like(activation)
    for dy, row in enumerate(_shifted(activation, reach)):
        for dx, moved in enumerate(row):
            tile = weights[:, dy * height : (dy + 1) * height, dx * width : (dx + 1) * width]
            total += tile[..., None] * moved
    return total


def sums_under_masks(masks: Array, sensitivities: Array) -> Array:
    """Sum (image, class, y, x) sensitivities under the masks, into (image, concept, class)."""
    xp = namespace(masks)
    n, n_concepts = masks.shape[:2]
    weights = xp.reshape(xp.astype(masks, sensitivities.dtype), (n, n_concepts, -1))
    return weights @ xp.reshape(sensitivities, (n, sensitivities.shape[1], -1)).mT
