"""The intervals of a mean, of a share of images, and of the difference between two shares.

Twins and the images of one group are not independent, so an interval is as wide as it would be
for one image from each.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

USUAL_CHANCE = 0.025  # that the truth lies beyond one end of a 95% interval


class Interval(NamedTuple):
    """Holds a mean with its 95% interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, values: pd.Series, units: pd.Series, chance: float = USUAL_CHANCE) -> "Interval":
        """Return Student's interval. The values of one unit count as a single observation."""
        means = values.groupby(units).mean()
        reach = stats.t.isf(chance, len(means) - 1) * means.sem() if len(means) > 1 else math.nan
        return cls(means.mean(), means.mean() - reach, means.mean() + reach)


def share_bounds(share: Any, count: Any, chance: float = USUAL_CHANCE) -> tuple[Any, Any]:
    """Return Wilson's bounds of a share, or of an array of shares. The counts need not be whole."""
    z = stats.norm.isf(chance)
    centre = (share + z**2 / (2 * count)) / (1 + z**2 / count)
    reach = z * np.sqrt(share * (1 - share) * count + z**2 / 4) / (count + z**2)
    return np.maximum(0, centre - reach), np.minimum(1, centre + reach)


def difference_bounds(
    gains: Any, losses: Any, count: Any, chance: float = USUAL_CHANCE
) -> tuple[Any, Any]:
    """Return the bounds of the share of `gains` less that of `losses`, among the same images.

    They are those of Agresti and Min (2005), which stay sound if few images differ.
    """
    ahead, behind, total = gains * count + 0.5, losses * count + 0.5, count + 2
    centre = (ahead - behind) / total
    reach = stats.norm.isf(chance) * np.sqrt(ahead + behind - (ahead - behind) ** 2 / total) / total
    mean = gains - losses
    return np.clip(centre - reach, -1, mean), np.clip(centre + reach, mean, 1)


def share_interval(hits: np.ndarray, units: np.ndarray) -> Interval:
    """Return the mean of each image's score, from 0 to 1, with its interval."""
    share = float(hits.mean())
    return Interval(share, *map(float, share_bounds(share, len(np.unique(units)))))


def difference_interval(first: np.ndarray, second: np.ndarray, units: np.ndarray) -> Interval:
    """Return by how much more often `first` is true than `second`, for the same images."""
    gains, losses = (float(each.mean()) for each in (first & ~second, second & ~first))
    bounds = difference_bounds(gains, losses, len(np.unique(units)))
    return Interval(gains - losses, *map(float, bounds))
