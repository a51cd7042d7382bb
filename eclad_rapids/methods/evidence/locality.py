"""Whether a class has local evidence, or is only told by what its images lack.

Every image has a peak in its evidence map. A region *stands out* if it is unusual for its place in
the other classes' images, and if those hold nothing like it in any place.
"""

import numpy as np

from eclad_rapids.lads.importance import mean_or_zero

LOCAL_FROM = 0.3  # the share of a class's evidence that must lie in regions that stand out
_SURPRISING_FROM = 1.5
_ECHO_UP_TO = 0.75


def echoes(descriptors: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Say how strongly each region recurs in a typical other image. 1 is at its full strength.

    `descriptors` is (region, channel), and `others` is (image, cell, channel). Both are deviations
    from the reference, in one layer.
    """
    strongest = [(cells @ descriptors.T).max(axis=0) for cells in others]
    return mean_or_zero(np.median(strongest, axis=0), (descriptors**2).sum(axis=1))


def share_standing_out(shares: np.ndarray, surprises: np.ndarray, echo: np.ndarray) -> float:
    """Return the share of the regions' evidence that lies in those that stand out."""
    stands_out = (surprises > _SURPRISING_FROM) & (echo < _ECHO_UP_TO)
    return float(shares[stands_out].sum() / shares.sum())
