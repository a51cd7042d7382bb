"""Jaccard index, NMI and ARI of two binary masks, from their areas and that of their overlap."""

import numpy as np
from scipy.special import entr


def overlap_scores(
    both: np.ndarray, first: np.ndarray, second: np.ndarray, total: int
) -> np.ndarray:
    """Return the Jaccard index, NMI and ARI, stacked on a new first axis.

    `first` and `second` are the masks' areas and `both` is their overlap, out of `total` pixels.
    The three arrays broadcast.
    """
    both, first, second = np.broadcast_arrays(both, first, second)
    joint = np.stack([both, first - both, second - both, total - first - second + both]) * 1.0
    margins = [np.stack([area, total - area]) * 1.0 for area in (first, second)]

    def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
        # A zero denominator means two equal partitions, which scikit-learn also scores as 1.
        return np.divide(numerator, denominator, out=np.ones(both.shape), where=denominator > 0)

    def entropy(counts: np.ndarray) -> np.ndarray:
        return entr(counts / total).sum(axis=0)

    def pairs(counts: np.ndarray) -> np.ndarray:
        return (counts * (counts - 1) / 2).sum(axis=0)

    entropies = entropy(margins[0]) + entropy(margins[1])
    chance = pairs(margins[0]) * (pairs(margins[1]) / (total * (total - 1) / 2))
    return np.stack(
        [
            ratio(joint[0], joint[:3].sum(axis=0)),
            ratio(np.maximum(entropies - entropy(joint), 0), entropies / 2),
            ratio(pairs(joint) - chance, (pairs(margins[0]) + pairs(margins[1])) / 2 - chance),
        ]
    )
