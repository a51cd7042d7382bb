"""Representation correctness (Eq. 10) and importance correctness (Eq. 11), and their limits."""

import math
from dataclasses import dataclass

import numpy as np

from eclad_rapids.errors import InputError

SECTION = "validation"
MEASURES = ("dst", "dst_pixels", "jaccard", "nmi", "ari")


@dataclass(frozen=True)
class Correctness:
    """Two scores of how well concepts match the ground truth, under one form of distance (DST).

    A concept is *aligned* if the primitive nearest to it decides the class, and lies within the
    threshold.

    Attributes
    ----------
    rc : float or None
        Representation correctness: minus the aligned concepts' mean distance. 0 is best.
    ic : float or None
        Importance correctness: how much more important the aligned concepts are than the others,
        as a share of the largest importance. 1 is best.
    aligned : int
        How many concepts are aligned.
    threshold : float
        The distance below which a concept can be aligned.
    reason : str or None
        Why `rc` or `ic` is None, if one is.

    Examples
    --------
    >>> import numpy as np
    >>> primitives = np.zeros((1, 8, 8), int)
    >>> primitives[0, :4, :4] = 1
    >>> masks = np.stack([primitives == 1, primitives == 0], axis=1)  # two perfect concepts
    >>> result = eclad.validate_masks(masks, [1.0, 0.25], primitives, important=[1])
    >>> result.summed.aligned, result.summed.ic
    (1, 0.75)
    """

    rc: float | None
    ic: float | None
    aligned: int
    threshold: float
    reason: str | None


def associate(
    distances: np.ndarray, important: np.ndarray, threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return each concept's nearest primitive, and whether the concept is aligned.

    `distances` is DST, of shape (primitive, concept).
    """
    nearest = distances.argmin(axis=0)
    return nearest, important[nearest] & (distances.min(axis=0) < threshold)


def correctness(
    distances: np.ndarray, important: np.ndarray, importances: np.ndarray, threshold: float
) -> Correctness:
    """Compute RC and IC from (primitive, concept) distances."""
    _, aligned = associate(distances, important, threshold)
    if not aligned.any():
        reason = "No concept is aligned with an important primitive."
        return Correctness(None, None, 0, threshold, reason)
    rc = -float(distances.min(axis=0)[aligned].mean())
    weights = np.abs(importances)
    if not weights.any():
        return Correctness(rc, None, int(aligned.sum()), threshold, "Every importance is 0.")
    unaligned = 0.0 if aligned.all() else weights[~aligned].mean()
    ic = float((weights[aligned].mean() - unaligned) / weights.max())
    return Correctness(rc, ic, int(aligned.sum()), threshold, None)


def choose_thresholds(
    size: tuple[int, int], threshold: float | None, threshold_pixels: float | None
) -> tuple[float, float]:
    """Check the thresholds that were given, and use the default for any that was not.

    That of the summed DST is 1e6 at 224 px, and grows with the cube of the side, as a sum of
    distances over an area does. That of DST in pixels is a tenth of the diagonal.
    """
    for option, value in (("--threshold", threshold), ("--threshold-pixels", threshold_pixels)):
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{option} must be a finite number above 0, not {value}.")
    summed = 1e6 * (math.sqrt(size[0] * size[1]) / 224) ** 3
    return threshold or summed, threshold_pixels or math.hypot(*size) / 10
