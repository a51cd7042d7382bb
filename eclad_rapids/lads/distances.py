"""How far each pixel's LAD lies from its nearest centroid."""

from collections.abc import Sequence

import numpy as np

from eclad_rapids.backend.arrays import Array, on_device_of
from eclad_rapids.lads.assignment import NearestCentroid
from eclad_rapids.lads.steps import Steps


def squared_distances(
    activations: Sequence[Array], centroids: np.ndarray, scale: np.ndarray, steps: Steps
) -> Array:
    """Return the squared distance from each pixel's LAD to its nearest centroid, (image, y, x).

    That is `‖d‖² − 2 max(d·γ − ½‖γ‖²)`, where `‖d‖²` is computed as a sensitivity with `g = a`.
    """
    # With the origin at the centroids' mean, the subtraction loses fewer digits.
    mean = centroids.mean(axis=0)
    edges = np.cumsum([a.shape[-1] for a in activations])[:-1]
    parts = zip(activations, np.split(mean, edges), np.split(scale, edges), strict=True)
    moved = [(a - on_device_of(m, a, a.dtype)) * on_device_of(s, a, a.dtype) for a, m, s in parts]
    centres = (centroids - mean) * scale
    rule = NearestCentroid.on_device_of(centres, np.ones_like(scale), moved)
    best = steps.best_scores(moved, rule)
    # The rule subtracts the mean from its bias, so that has to be added back.
    left_out = float((centres**2).sum(axis=1).mean())
    return steps.sensitivities(moved, moved) - 2 * best + left_out
