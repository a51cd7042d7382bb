"""The 95% intervals of a share of images, and of the difference between two shares of them.

Twins and the images of one group are not independent, so an interval is as wide as it would be
for one image from each.
"""

import math

import numpy as np

from eclad_rapids.audits.effects import Interval

_Z = 1.96


def share_interval(hits: np.ndarray, units: np.ndarray) -> Interval:
    """Return the mean of each image's score, from 0 to 1, with Wilson's interval."""
    share, count = float(hits.mean()), len(np.unique(units))
    centre = (share + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
    reach = _Z * math.sqrt(share * (1 - share) * count + _Z**2 / 4) / (count + _Z**2)
    return Interval(share, max(0, centre - reach), min(1, centre + reach))


def difference_interval(first: np.ndarray, second: np.ndarray, units: np.ndarray) -> Interval:
    """Return by how much more often `first` is true than `second`, for the same images.

    The interval is that of Agresti and Min (2005), which stays sound if few images differ.
    """
    count = len(np.unique(units))
    gains, losses = (float(each.mean()) for each in (first & ~second, second & ~first))
    ahead, behind, total = gains * count + 0.5, losses * count + 0.5, count + 2
    centre = (ahead - behind) / total
    reach = _Z * math.sqrt(ahead + behind - (ahead - behind) ** 2 / total) / total
    mean = gains - losses
    return Interval(mean, min(mean, max(-1, centre - reach)), max(mean, min(1, centre + reach)))
