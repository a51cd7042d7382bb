"""CS (Eq. 6) and RI (Eq. 7), from sums of sensitivities. The arrays are small NumPy ones."""

from typing import NamedTuple

import numpy as np


class ClassTotals(NamedTuple):
    """Sums over a concept's pixels, each (concept, class). Those of two blocks add up."""

    pixels: np.ndarray  # in the class's images
    own: np.ndarray  # of the sensitivity to the class, in the class's images
    rivals: np.ndarray  # of the sensitivities to all other classes, in the class's images
    elsewhere: np.ndarray  # of the sensitivity to the class, in all other images


def class_totals(sums: np.ndarray, counts: np.ndarray, groups: np.ndarray) -> ClassTotals:
    """Add up (image, concept, class) sums and (image, concept) counts in each class's images.

    `groups` is boolean (image, class), and says which images those are.
    """
    sums = sums.astype(np.float64)
    inside, elsewhere = (np.einsum("ijk,ik->jk", sums, member) for member in (groups, ~groups))
    return ClassTotals(
        pixels=counts.astype(np.int64).T @ groups,
        own=inside,
        rivals=sums.sum(axis=2).T @ groups - inside,
        elsewhere=elsewhere,
    )


def mean_or_zero(total: np.ndarray, count: np.ndarray) -> np.ndarray:
    return np.divide(total, count, out=np.zeros(np.shape(total)), where=count > 0)


def contrastive_sensitivity(totals: ClassTotals, all_pixels: np.ndarray) -> np.ndarray:
    """Return CS (Eq. 6), (concept, class). Means are over pixels, and a mean over none is 0.

    `all_pixels` counts each concept's pixels in all images, of which each may have several classes.
    """
    pixels_elsewhere = all_pixels[:, None] - totals.pixels
    inside = mean_or_zero(totals.own, totals.pixels)
    return inside - mean_or_zero(totals.elsewhere, pixels_elsewhere)


def importance_from_shares(shares: np.ndarray) -> np.ndarray:
    """Scale the concepts' shares of their classes' evidence so that the largest is 1."""
    return mean_or_zero(shares, shares.max(axis=-1, keepdims=True, initial=0))


def relative_importance(contrastive: np.ndarray) -> np.ndarray:
    """Return RI (Eq. 7): a concept's signed CS of largest magnitude, over the largest of all."""
    strongest = contrastive[np.arange(len(contrastive)), np.abs(contrastive).argmax(axis=1)]
    return mean_or_zero(strongest, np.abs(strongest).max())
